"""Each variant of the core on the device, in each precision, against the explicit back end in fp32 on the CPU."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.parts import Checks, Failed, Setup, within
from triptych._support.hardware import tf32
from triptych.core import CoreConfig, KeyValueCache, Stack, Visibility
from triptych.core.kernels.cuda.gate import without_gpu_kernels
from triptych.core.mixers import MIXERS

VARIANTS: dict[str, dict[str, Any]] = {
    "auto back end": {},
    "fused back end": {"backend": "fused"},
    "explicit back end": {"backend": "explicit"},
    "narrow heads": {"heads": 8, "attention_width": 96},
    "rotary": {"positions": "rotary"},
    "alibi": {"positions": "alibi"},
    "relative": {"positions": "relative"},
    "window": {"window": 3},
    "window, relative": {"window": 3, "positions": "relative"},
    "grouped queries": {"heads": 4, "key_value_heads": 2, "qk_norm": True, "gated_output": True},
    "other block": {"norm": "rms", "norm_placement": "post", "activation": "swiglu", "layer_scale": 0.5, "bias": False},
    "sinks, cap, convolution": {"attention_sinks": True, "score_cap": 5.0, "short_convolution": 4},
    **{f"mixer {name}": {"mixer": name, "positions": "rotary"} for name in MIXERS if name != "softmax"},
}
"""Settings of CoreConfig."""

_BASE = {"width": 128, "heads": 2, "layers": 2, "feedforward": 128, "dropout": 0.0}
_LIMITS = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
"""Of ‖found - expected‖ / ‖expected‖, for each tensor."""
_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
_GRID, _TOKENS, _MEMORY = (14, 15), 211, 37
"""Long enough for a window to be tiled, and no multiple of a kernel's block."""
_DECODED = 3
_MOST_DRAWS, _MOST_MOVED = 8, 2e-2
_LAYOUTS = ("padded", "image", "causal", "cross")


def checks(setup: Setup) -> Checks:
    return {name: partial(compare, setup, settings) for name, settings in VARIANTS.items()}


def compare(setup: Setup, settings: dict[str, Any]) -> str:
    config = CoreConfig(**_BASE | settings)
    # A CPU has no TF32, and most are very slow in fp16.
    errors: dict[str, dict[str, float]] = {name: {} for name in (("fp32", "bf16") if setup.is_rehearsal else _LIMITS)}
    for layout in _LAYOUTS:
        kind = {"decoder": layout == "causal", "cross": layout == "cross"}
        stack, (reference, inputs, expected) = Stack(config, **kind), _well_conditioned_case(config, kind, layout)
        stack.load_state_dict(reference.state_dict())
        for precision, found in errors.items():
            results = _results(copy.deepcopy(stack), layout, inputs, setup.device, precision)
            found |= {f"{layout}, {name}": error for name, error in _errors(results, expected).items()}
    verdicts, has_failed = [], False
    for precision, found in errors.items():
        try:
            verdicts.append(f"{precision}: {within(found, _LIMITS[precision])}")
        except Failed as failure:
            verdicts.insert(0, f"{precision}: {failure}")
            has_failed = True
    if has_failed:
        raise Failed("; ".join(verdicts))
    return "; ".join(verdicts)


def _well_conditioned_case(
    config: CoreConfig, kind: dict[str, bool], layout: str
) -> tuple[Stack, list[Tensor], dict[str, Tensor]]:
    """Draws a reference, its inputs and its results, such that rounding the case to bf16 hardly moves those results.

    In some draws it does, as where a norm follows an output near zero, and then no kernel could match them.
    """
    for _ in range(_MOST_DRAWS):
        reference = Stack(replace(config, backend="explicit"), **kind)
        with torch.no_grad():  # So that no zero bias or unit gain hides a fault.
            for weight in reference.parameters():
                weight.add_(0.05 * torch.randn_like(weight))
        inputs = [torch.randn(3, tokens, config.width) for tokens in (_TOKENS, _MEMORY, _TOKENS)]
        rounded = copy.deepcopy(reference).bfloat16().float()
        moved = _results(rounded, layout, [part.bfloat16().float() for part in inputs], "cpu", "fp32")
        expected = _results(reference, layout, inputs, "cpu", "fp32")
        if max(_errors(moved, expected).values()) < _MOST_MOVED:
            break
    return reference, inputs, expected


def _results(stack: Stack, layout: str, inputs: list[Tensor], device: str, precision: str) -> dict[str, Tensor]:
    """The output, every gradient, and a decoder's last tokens once more through its cache."""
    x, memory, direction = (tensor.to(device, copy=True) for tensor in inputs)
    stack.to(device)

    def padded(tokens: int, shortest: int) -> Visibility:
        lengths = torch.tensor([[tokens], [tokens // 2], [shortest]], device=device)
        return Visibility(torch.arange(tokens, device=device) < lengths)

    context = {
        "padded": [padded(_TOKENS, 1)],
        "image": [Visibility(grid=_GRID, global_tokens=1)],
        "causal": [Visibility(causal=True)],
        "cross": [Visibility(causal=True), memory, padded(_MEMORY, 0)],  # The last row sees no key at all.
    }[layout]
    if layout == "padded":  # No loss reads the outputs at padding.
        direction = context[0].without_padding(direction)
    autocast = partial(torch.autocast, device, _AUTOCAST.get(precision), enabled=precision in _AUTOCAST)
    # Compiling Triton's kernels for each case would be slow. They have parts of their own.
    with tf32(precision == "tf32"), without_gpu_kernels():
        with autocast():
            results = {"output": stack(x.requires_grad_(), *context)}
        results["output"].backward(direction.to(results["output"].dtype))
        if context[0].causal:
            with torch.no_grad(), autocast():
                cache, pieces = KeyValueCache(), x.split([_TOKENS - _DECODED - 2, 2, *[1] * _DECODED], dim=1)
                results["cached output"] = torch.cat([stack(new, *context, cache=cache) for new in pieces][1:], dim=1)
    weights = {"the input": x, **dict(stack.named_parameters())}
    results |= {f"the gradient of {name}": weight.grad for name, weight in weights.items() if weight.grad is not None}
    return {name: tensor.detach().float().cpu() for name, tensor in results.items()}


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    least = 0.1 * torch.stack([tensor.norm() for name, tensor in expected.items() if "gradient" in name]).median()
    return {
        name: float((found[name] - tensor).norm() / tensor.norm().clamp(min=least if "gradient" in name else 0))
        for name, tensor in expected.items()
    }
