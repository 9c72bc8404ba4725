"""Finds where an answer forms, by the logit lens (nostalgebraist, 2020) and direct shares (Elhage et al., 2021)."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triptych._support.hardware import full_precision
from triptych.core.stack import Branch
from triptych.errors import require
from triptych.inspection.activations import intervening
from triptych.inspection.layer_tables import as_lists, by_layer
from triptych.models.answers import Answers, Contrast
from triptych.models.predictor import Predictor
from triptych.models.subjects import Subject

logger = logging.getLogger(__name__)

_LEADING = 3
_WRITERS = ("heads", "attention", "cross_heads", "cross_attention", "feedforward")


@dataclass(frozen=True)
class Lens:
    contrast: Contrast
    logits: Tensor
    """Holds the (1 + layers, answers) logits that the model would give from its embeddings, and after each layer."""
    shares: dict[str, Tensor]
    """Holds what each part adds directly to the contrast: (layers, heads) for heads, and (layers,) for sublayers."""
    embedding: float
    cut: str = ""

    @property
    def total(self) -> float:
        return float(self.contrast(self.logits[-1]))

    @property
    def rest(self) -> float:
        """Returns what no part accounts for: the biases of norms and of the head, and the head's nonlinearity."""
        return self.total - self.embedding - sum(float(own.sum()) for own in self.shares.values() if own.ndim == 1)

    def report(self) -> dict[str, Any]:
        """Returns what `triptych lens --json` prints."""
        answers, chosen, layers = self.contrast.answers, self.contrast.answer, []
        for layer, (logits, values) in enumerate(zip(self.logits, answers.values(self.logits), strict=True), -1):
            leading = logits.topk(min(_LEADING, len(logits))).indices.tolist()
            layers.append(
                {
                    "after": "embedding" if layer < 0 else layer,
                    answers.unit: float(values[chosen]),
                    "rank": 1 + int((logits > logits[chosen]).sum()),
                    "contrast": float(self.contrast(logits)),
                    "leading": [{"answer": answers.name(n), answers.unit: float(values[n])} for n in leading],
                }
            )
        shares = {name: as_lists(own) if own.ndim == 2 else own.tolist() for name, own in self.shares.items()}
        answer, against = self.contrast.names
        direct = {"total": self.total, "embedding": self.embedding, **shares, "rest": self.rest}
        return {"answer": answer, "against": against, "layers": layers, "direct": direct, "cut": self.cut or None}


def logit_lens(
    predictor: Predictor, subject: Subject, *, answer: str | None = None, against: str | None = None
) -> Lens:
    """Puts each layer's residual stream in the last one's place, so that the final norm and the head decode it."""
    network, answers = predictor.network, predictor.answers or Answers()
    inputs = subject.inputs_on(predictor.device)
    if subject.cut:
        logger.warning(subject.cut)
    with torch.no_grad(), full_precision(predictor.device):
        with intervening(network, ["*.residual_pre", "*.residual_post"]) as seen:
            final = predictor.checked(answers.logits(network, inputs)[0])
        stack = _last_stack(seen)
        last, rows = f"{stack[-1]}.residual_post", []
        for block in stack:
            stream = seen[f"{block}.residual_pre"][0][:, : seen[last][0].shape[1]]
            with intervening(network, replace={last: stream}):
                rows.append(answers.logits(network, inputs)[0])
    chosen = int(final.argmax()) if answer is None else answers.likeliest(answer, final)
    contrast = Contrast(answers, chosen, None if against is None else answers.likeliest(against, final))
    return Lens(contrast, torch.stack([*rows, final]).cpu(), *direct_shares(predictor, inputs, contrast), subject.cut)


def direct_shares(
    predictor: Predictor, inputs: Sequence[Tensor], contrast: Contrast | None = None
) -> tuple[dict[str, Tensor], float]:
    """Multiplies each part's output by the gradient along the residual stream alone, with every norm's scale fixed.

    That path is linear, so the products are the terms of a sum. It also returns the embedding's share. The contrast
    defaults to that of the leading answer.
    """
    network, answers = predictor.network, predictor.answers or Answers()
    with ExitStack() as context:
        for manager in (torch.enable_grad(), full_precision(predictor.device)):
            context.enter_context(manager)
        for branch in (module for module in network.modules() if isinstance(module, Branch)):
            context.enter_context(branch.sublayer.register_forward_pre_hook(lambda _, x: (x[0].detach(), *x[1:])))
        with _FixedScales(), intervening(network, "*", {"*": torch.Tensor.requires_grad_}) as seen:
            logits = predictor.checked(answers.logits(network, inputs)[0])
        stack = _last_stack(seen)
        names = [f"{block}.{part}" for block in stack for part in _WRITERS if f"{block}.{part}" in seen]
        outputs = {name: seen[name][0] for name in [f"{stack[0]}.residual_pre", *names]}
        contrast = contrast or Contrast(answers, int(logits.argmax()))
        found = torch.autograd.grad(contrast(logits), list(outputs.values()), materialize_grads=True)
        gradients = dict(zip(outputs, found, strict=True))
        terms = {
            name: (output.detach() * gradients[name])[0].flatten(1).sum(1).cpu() for name, output in outputs.items()
        }
        silenced = dict.fromkeys((name for name in names if name.endswith("heads")), 0.0)
        with torch.no_grad(), intervening(network, "*attention", silenced) as biases:
            answers.logits(network, inputs)
    rows = defaultdict[str, dict[int, Tensor]](dict)
    for name in names:
        block, _, part = name.rpartition(".")
        rows[part][stack.index(block)] = terms[name] if name in silenced else terms[name].sum()[None]
    for name in silenced:
        whole = name.removesuffix("heads") + "attention"
        beyond_bias = float(terms[whole].sum()) - float((biases[whole][0] * gradients[whole]).sum())
        if abs(float(terms[name].sum()) - beyond_bias) > 1e-3 + 1e-2 * float(terms[name].abs().sum()):
            logger.warning(f"{whole} is no sum over its heads, so their shares are estimates.")
            break
    shares = {part: by_layer(own) if part.endswith("heads") else by_layer(own)[:, 0] for part, own in rows.items()}
    return shares, float(terms[f"{stack[0]}.residual_pre"].sum())


def _last_stack(seen: dict[str, list[Tensor]]) -> list[str]:
    """Names the blocks whose residual stream the answer is read from."""
    require(all(len(calls) == 1 for calls in seen.values()), "The lens needs a network that runs each block once.")
    blocks = list(dict.fromkeys(name.rpartition(".")[0] for name in seen))
    return [block for block in blocks if block.rpartition(".")[0] == blocks[-1].rpartition(".")[0]]


class _FixedScales(TorchFunctionMode):
    """In this mode a norm's output is unchanged, but no gradient flows through the scale that it divides by."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.layer_norm, F.rms_norm):
            return func(*args, **kwargs or {})
        (call := inspect.signature(func).bind(*args, **kwargs or {})).apply_defaults()
        x, weight, bias, epsilon = map(call.arguments.get, ("input", "weight", "bias", "eps"))
        assert x is not None
        axes = tuple(range(-len(call.arguments["normalized_shape"]), 0))
        x = x - x.mean(axes, keepdim=True) if func is F.layer_norm else x
        x = x * (x.detach().square().mean(axes, keepdim=True) + (epsilon or torch.finfo(x.dtype).eps)).rsqrt()
        return x * (1 if weight is None else weight) + (0 if bias is None else bias)
