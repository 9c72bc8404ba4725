"""Checks what a step or a mixer would learn: whether every weight gets a gradient, and whether a slow form agrees."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from triptych.core import Visibility
from triptych.core.auxiliary import collect_auxiliary
from triptych.testing.invariants import EVERYWHERE, Checks, Invariant
from triptych.testing.layers import Layer
from triptych.testing.leaks import CAUSAL, SHORT

_GRADIENT_ROUNDING = 10
"""A gradient sums over all tokens, and may differ by this many times the outputs' tolerance."""
_PATCHES = Visibility(grid=(2, (SHORT - 2) // 2), global_tokens=2)


def weights_without_gradient(layers: Sequence[Layer], lengths: Sequence[int]) -> list[str]:
    """Names the weights that get no gradient, or only zeros, in any of these layers at any of these lengths.

    Each row of a linear layer counts by itself, since one projection often makes several things, such as a gate.
    """
    rows = {name: set(range(len(own))) for layer in layers for name, own in _in_rows(layer, _weights(layer)).items()}
    unused = {name: set(own) for name, own in rows.items()}

    def try_pass(layer: Layer, tokens: int, visibility: Visibility, seed: int) -> None:
        if any(unused.values()):
            for name, gradient in _in_rows(layer, _gradients(layer, tokens, visibility, seed)).items():
                unused[name] -= set(gradient.ne(0).any(1).nonzero()[:, 0].tolist())

    for layer in layers:
        layer.module.train()
        for seed, (tokens, visibility) in enumerate(itertools.product(lengths, _visibilities(layer))):
            try_pass(layer, tokens, visibility, seed)
        if "encoder" in layer.kinds:
            with suppress(Exception):  # A weight may serve only images, but a class need not take them.
                try_pass(layer, SHORT, _PATCHES, 0)
    return [
        name if own == rows[name] else f"{name} in {len(own)} of its {len(rows[name])} rows, from row {min(own)}"
        for name, own in unused.items()
        if own
    ]


def _in_rows(layer: Layer, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes one row of each tensor, unless it belongs to a linear layer's matrix."""
    linear = {id(part.weight) for part in layer.module.modules() if isinstance(part, nn.Linear)}
    weights = _weights(layer)
    return {name: own if id(weights[name]) in linear else own.reshape(1, -1) for name, own in tensors.items()}


def _gradients(layer: Layer, tokens: int, visibility: Visibility, seed: int) -> dict[str, Tensor]:
    with collect_auxiliary() as added:
        output = layer(*layer.inputs(3 if tokens < 100 else 1, tokens), visibility, seed=seed)
    loss = sum((loss for _, loss in added.losses), (output * layer.draw(*output.shape)).sum())
    if not (loss.requires_grad and (weights := _weights(layer))):
        return {}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()), materialize_grads=True), strict=True))


def reference_checks(reference: Callable[..., Any] | None) -> Checks:
    """Returns the check against a user's slow form, if there is one."""
    if reference is None:
        return {}
    return {Invariant("reference", "it must agree with your slow form"): (EVERYWHERE, partial(_agreement, reference))}


def _agreement(reference: Callable[..., Any], layer: Layer, *inputs: Tensor) -> str | None:
    for visibility in _visibilities(layer):
        if layer.randomness(*inputs, visibility)[0]:
            if layer.module.training:
                continue
            return "it is random, so it cannot be compared"
        found = _output_and_gradients(layer, partial(layer.forward, visibility=visibility), inputs)
        wanted = _output_and_gradients(layer, partial(layer.slowly, reference, visibility=visibility), inputs)
        for name, own in found.items():
            if own.shape != wanted[name].shape:
                return f"{name} has the shape {tuple(own.shape)}, and the reference's {tuple(wanted[name].shape)}"
            gap = float((own - wanted[name]).abs().max() / wanted[name].abs().max().clamp(min=1))
            if not gap <= layer.allowed_gap * (1 if own is found["the output"] else _GRADIENT_ROUNDING):
                return f"{name} differs by up to {gap:.2g}, {'with' if visibility.causal else 'without'} causal"
    return None


def _output_and_gradients(layer: Layer, form: Callable[..., Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    # Gradients are on in evaluation mode too, since a class with dropout can be compared only there.
    output = layer.run(torch.enable_grad()(form), *leaves)
    sources = dict(zip(layer.input_names, leaves, strict=True)) | _weights(layer)
    gradients: Sequence[Tensor] = [torch.zeros_like(source) for source in sources.values()]
    if output.requires_grad:
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        gradients = torch.autograd.grad(output, list(sources.values()), direction, materialize_grads=True)
    named = {f"the gradient of {name}": gradient for name, gradient in zip(sources, gradients, strict=True)}
    return {"the output": output.detach()} | named


def _weights(layer: Layer) -> dict[str, Tensor]:
    return {name: weight for name, weight in layer.module.named_parameters() if weight.requires_grad and weight.numel()}


def _visibilities(layer: Layer) -> list[Visibility]:
    return [CAUSAL] * ("decoder" in layer.kinds) + [Visibility()] * (set(layer.kinds) != {"decoder"})
