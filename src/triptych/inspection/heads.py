"""Measures each head's entropy, distance and pattern, and what is lost without it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from triptych.core.capture import AttentionCall, attention_steps
from triptych.core.visibility import places
from triptych.errors import InputError
from triptych.inspection.activations import Site, intervening
from triptych.inspection.attention import Attention, entropy, shares, trace
from triptych.inspection.layer_tables import by_layer
from triptych.inspection.lens import direct_shares
from triptych.models.predictor import Predictor
from triptych.models.subjects import Subject

PATTERNS = ("previous_token", "duplicate_token", "induction")


@dataclass(frozen=True)
class Head:
    kind: str
    layer: int
    head: int
    entropy: float
    """Holds the mean over queries, in nats. It is 0 for a single key, and log(keys) for uniform attention."""
    distance: float | None
    """The head looks this far on average, in tokens or patches. Cross-attention has no distance."""
    change: dict[str, float]
    """Maps each metric to its change when this head's output is zero."""


def survey_heads(
    predictor: Predictor, subjects: Iterable[Subject], score: Callable[[], dict[str, float]]
) -> tuple[list[Head], dict[str, float]]:
    """Returns every head, and the metrics of the intact model. `score` is called once for each head, and once more."""
    entropies, distances = defaultdict(list), defaultdict(list)
    for subject in subjects:
        for call in trace(predictor, subject)[0]:
            weights = call.weights()[0]
            entropies[call.name].append(entropy(weights).mean(-1))
            distances[call.name].append(mean_distance(call, weights))
    baseline, heads = score(), []
    for name, module, step in attention_steps(predictor.network):
        if not name.startswith("pool."):
            spread, reach = torch.stack(entropies[name]).mean(0), torch.stack(distances[name]).mean(0)
            for head in range(len(spread)):
                with intervening(module, replace={f"heads.{head}": 0}, sites={"heads": Site(step)}):
                    change = {metric: value - baseline[metric] for metric, value in score().items()}
                distance = None if module.kind == "cross" else float(reach[head])
                heads.append(Head(module.kind, module.layer, head, float(spread[head]), distance, change))
    return sorted(heads, key=lambda head: ("encoder", "decoder", "cross").index(head.kind)), baseline


def pattern_scores(predictor: Predictor) -> dict[str, Tensor]:
    """Scores a language model's heads, as (layers, heads), on random tokens that repeat (Olsson et al., 2022).

    Each is the share of a row's absolute weight that goes to one key: the token before the query, the query's earlier
    copy, or the token after that copy.
    """
    if (repeated := predictor.repeated_tokens()) is None:
        return {}
    tokens, period = repeated
    found: dict[str, dict[int, Tensor]] = {name: {} for name in PATTERNS}
    for call in trace(predictor, Subject((tokens,), {}, str))[0]:
        weights = shares(call.weights().float()).mean(0).cpu()
        # The first token is left out as a key, since many heads rest there.
        for name, back, queries in zip(
            PATTERNS, (1, period, period - 1), (2 * period - 1, period, period), strict=True
        ):
            found[name][call.layer] = weights.diagonal(-back, 1, 2)[:, -queries:].mean(1)
    return {name: by_layer(layers) for name, layers in found.items()}


def with_scores(attention: Attention, predictor: Predictor, subject: Subject) -> Attention:
    """Adds the scores that the page can sort heads by."""
    everywhere = pattern_scores(predictor)
    if subject.explained is not None:
        with suppress(InputError):  # A network that is not built from blocks has no residual stream to follow.
            direct = direct_shares(predictor, subject.inputs_on(predictor.device))[0]
            if "heads" in direct:
                everywhere["direct_share"] = direct["heads"]
    maps = {}
    for kind, own in attention.maps.items():
        scores = {name: table[own.layers] for name, table in everywhere.items()}
        maps[kind] = replace(own, scores=scores | {"entropy": torch.stack([entropy(w).mean(-1) for w in own.weights])})
    return replace(attention, maps=maps)


def mean_distance(call: AttentionCall, weights: Tensor) -> Tensor:
    """Returns how far each head looks on average. CLS and registers have no position, so they are left out."""
    first, (queries, keys) = call.visibility.global_tokens, places(call.query, call.key)
    offsets = call.visibility.coordinates(keys[first:]) - call.visibility.coordinates(queries[first:])[:, None]
    between = weights[:, first:, first:].abs()
    return ((between * offsets.float().norm(dim=-1)).sum(-1) / between.sum(-1).clamp(min=1e-30)).mean(-1)
