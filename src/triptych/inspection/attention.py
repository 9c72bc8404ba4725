"""Collects one input's attention weights with their labels, and estimates in three ways which tokens mattered."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Self

import numpy as np
import torch
from torch import Tensor

from triptych._support.hardware import full_precision
from triptych._support.plugins import entries
from triptych.core.capture import AttentionCall, record_attention
from triptych.errors import listing, require
from triptych.models.predictor import Predictor
from triptych.models.subjects import Labels, Subject, Wording

MAX_WEIGHTS = 250_000_000
"""At most this many weights, a gigabyte, are kept at once."""
METHODS = {"attention": "Last layer's attention", "rollout": "Rollout", "relevance": "Relevance"}


@dataclass(frozen=True)
class AttentionMap:
    weights: Tensor
    """The shape is (layers, heads, queries, keys). A linear or recurrent mixer's weights may have any size and sign."""
    layers: list[int]
    """Holds the index of each kept layer in the stack."""
    queries: Labels
    keys: Labels
    scores: dict[str, Tensor] = field(default_factory=dict)
    """Maps the name of a measure to its (layers, heads) values."""

    def scaled(self) -> Self:
        """Scales the weights for display.

        If a layer has any outside 0 to 1, each becomes its signed share of its row.
        """
        if _are_shares(self.weights):
            return self
        return replace(self, weights=torch.stack([w if _are_shares(w) else w.sign() * shares(w) for w in self.weights]))

    def select(self, layer: int | None = None, head: int | None = None) -> Tensor:
        """Returns (queries, keys) weights, averaged over the layers or heads if none is chosen."""
        heads = self.weights.shape[1]
        require(layer is None or layer in self.layers, f"Layer {layer} is not among those kept, {self.layers}.")
        require(head is None or 0 <= head < heads, f"There is no head {head}: they are 0 to {heads - 1}.")
        weights = self.weights.mean(0) if layer is None else self.weights[self.layers.index(layer)]
        return weights.mean(0) if head is None else weights[head]

    def by_word(self) -> Self:
        """Attention to a word is the sum over its pieces, and attention from it is their mean (Clark et al., 2019)."""
        (queries, rows), (keys, columns) = self.queries.words(), self.keys.words()
        weights = _summed(_summed(self.weights, columns, -1), rows, -2) / torch.tensor(rows).bincount()[:, None]
        return replace(self, weights=weights, queries=queries, keys=keys)


@dataclass(frozen=True)
class Attention:
    task: str
    prediction: str
    maps: dict[str, AttentionMap]
    """Maps encoder, decoder or cross to its attention. The views show the first by default."""
    attributions: dict[str, Tensor]
    """Maps each method to every token's share in the prediction, through all layers. Not every task has these."""
    entropies: dict[str, float]
    """Maps "kind.layer" to its entropy in nats, averaged over heads and queries."""
    pixels: np.ndarray | None = None
    """Holds the image as the model takes it, as uint8 (channels, size, size)."""
    grid: tuple[int, int] | None = None
    """Holds the rows and columns of the image's patches, which are the last tokens."""
    wording: Wording = Wording()
    model: str = ""
    """Names the model and its mixer."""
    cut: str = ""

    def map(self, kind: str | None = None) -> AttentionMap:
        require(kind in (None, *self.maps), f"This model has no {kind} attention here, only {listing(self.maps)}.")
        return self.maps[kind or next(iter(self.maps))]

    def by_word(self) -> Self:
        if self.grid:
            return self
        owners = self.map().keys.words()[1]
        attributions = {method: _summed(found, owners, 0) for method, found in self.attributions.items()}
        return replace(self, maps={kind: m.by_word() for kind, m in self.maps.items()}, attributions=attributions)


def inspect_attention(
    predictor: Predictor, subject: Subject, *, layers: Collection[int] | None = None, with_relevance: bool = True
) -> Attention:
    """Collects the weights of `layers`, by default all. Any other layer's weights are dropped once they are used."""
    explains = with_relevance and subject.explained is not None
    calls, gradients = trace(predictor, subject, with_gradients=explains)
    kept = _kept(calls, layers)
    weights: dict[str, list[Tensor]] = {kind: [] for kind in subject.axes}
    entropies, means, weighted, readout = {}, list[Tensor](), [], subject.readout
    for call, gradient in zip(calls, gradients, strict=True):
        of_values = call.weights_of_values()[0]
        signed = call.by_token(of_values)
        layer = signed if _are_shares(signed) else shares(signed)
        if call.name.startswith("pool."):  # Attention pooling reads the patches by weights of its own.
            readout = torch.cat([torch.zeros(len(means[0]) - layer.shape[-1]), layer.mean(0)[0].cpu()])
            continue
        entropies[f"{call.kind}.{call.layer}"] = float(entropy(layer).mean())
        if call in kept:
            weights[call.kind].append(signed.cpu())
        if readout is not None:
            means.append(layer.mean(0).cpu())
        if gradient is not None:
            weighted.append(call.by_token(gradient_weighted(of_values, gradient[0], call.values[0])).cpu())
    attributions = {}
    if readout is not None:
        attributions = {"attention": readout @ means[-1], "rollout": rollout(means, readout)}
        if explains:
            attributions["relevance"] = relevance(weighted, readout)
    maps = {
        kind: AttentionMap(torch.stack(found), [call.layer for call in kept if call.kind == kind], *subject.axes[kind])
        for kind, found in weights.items()
        if found
    }
    details = subject.pixels, subject.grid, subject.wording, _title(predictor), subject.cut
    return Attention(predictor.task, subject.predict(), maps, attributions, entropies, *details)


def trace(
    predictor: Predictor, subject: Subject, *, with_gradients: bool = False
) -> tuple[list[AttentionCall], Sequence[Tensor | None]]:
    """Returns every attention call of one pass and, if asked, the gradient of the prediction at each one's output."""
    with (
        torch.set_grad_enabled(with_gradients),
        full_precision(predictor.device),
        record_attention(predictor.network) as calls,
    ):
        output = predictor.checked(predictor.network(*subject.inputs_on(predictor.device)))
        if not with_gradients or subject.explained is None:
            return calls, [None] * len(calls)
        outputs = [call.output for call in calls]
        return calls, torch.autograd.grad(subject.explained(output), outputs, materialize_grads=True)


def _title(predictor: Predictor) -> str:
    """Returns the model's name and, unless it is plain softmax, its attention."""
    core = predictor.config.core
    pattern = entries(core.mixer)
    mixers = [PurePath(pattern[layer % len(pattern)]).name for layer in range(core.layers)]
    mixer = f"layers: {', '.join(mixers)}" if len(set(mixers)) > 1 else "" if mixers[0] == "softmax" else mixers[0]
    return " · ".join(filter(None, [predictor.name, mixer, PurePath(core.attention.source or "").name]))


def _are_shares(weights: Tensor) -> bool:
    return bool(weights.min() >= 0 and weights.max() <= 1 + 1e-4)


def shares(weights: Tensor) -> Tensor:
    """Makes each row a distribution."""
    return weights.abs() / weights.abs().sum(-1, keepdim=True).clamp(min=1e-30)


def entropy(weights: Tensor) -> Tensor:
    """Returns the entropy of each row in nats, after making the row a distribution."""
    return torch.special.entr(shares(weights)).sum(-1)


def _kept(calls: list[AttentionCall], layers: Collection[int] | None) -> list[AttentionCall]:
    in_stacks = [call for call in calls if not call.name.startswith("pool.")]
    deepest = max(call.layer for call in in_stacks)
    for layer in layers or []:
        require(0 <= layer <= deepest, f"There is no layer {layer}: they are 0 to {deepest}.")
    kept = [call for call in in_stacks if layers is None or call.layer in layers]
    shapes = {(call.kind, call.query.shape[1]) for call in kept}
    require(
        len(shapes) == len(dict(shapes)),
        "These layers differ in their number of heads: choose among them with --layers.",
    )
    count = max(sum(call.size for call in kept), *(call.size for call in calls))
    require(
        count <= MAX_WEIGHTS,
        f"This input has {count:,} attention weights, past the limit of {MAX_WEIGHTS:,}: "
        "keep fewer layers with --layers, or shorten it.",
    )
    return kept


def _summed(x: Tensor, owners: list[int], axis: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = owners[-1] + 1
    return x.new_zeros(shape).index_add_(axis, torch.tensor(owners), x)


def rollout(weights: Sequence[Tensor], readout: Tensor) -> Tensor:
    """Follows attention through all layers, with half of each left to its skip connection (Abnar and Zuidema, 2020).

    Takes one (tokens, tokens) mean over heads for each layer, first layer first, and the (tokens,) shares that the
    prediction is read from. The result sums to 1.
    """
    for layer in reversed(weights):
        mixed = layer + torch.eye(len(layer))
        readout = readout @ (mixed / mixed.sum(-1, keepdim=True))
    return readout


def relevance(weighted: Sequence[Tensor], readout: Tensor) -> Tensor:
    """Rolls out each layer's `gradient_weighted` attention (Chefer, Gur and Wolf, 2021). The result sums to 1 or 0.

    The readout's own share is left out, since under mean pooling it is the same for every token.
    """
    gathered = torch.zeros_like(readout)
    for layer in reversed(weighted):
        gathered = gathered + (readout + gathered) @ layer
    return gathered / gathered.sum().clamp(min=torch.finfo(gathered.dtype).tiny)


def gradient_weighted(weights: Tensor, output_gradient: Tensor, value: Tensor) -> Tensor:
    """Multiplies each weight by its gradient, and returns the (queries, keys) mean over heads of the positive part."""
    return (weights * (output_gradient @ value.mT)).clamp(min=0).mean(0)
