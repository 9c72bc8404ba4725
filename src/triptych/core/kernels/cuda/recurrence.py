"""Runs the recurrence through the chunked kernels of flash-linear-attention (Yang and Zhang, 2024)."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych._support.hardware import full_precision
from triptych.core.kernels.cuda import gate

Scan = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor], tuple[Tensor, Tensor]]
"""Maps queries, keys, values, log decays, β and the first memory to the outputs and the last memory."""

IS_INSTALLED = importlib.util.find_spec("fla") is not None

_MISSING = "The recurrence's GPU kernels need the fla extra: in Triptych's folder, run pip install -e '.[fla]'."
_FEW_TOKENS = 32
"""Up to here the plain form is a single chunk, and the library would compile other kernels than the checked ones."""
_WIDTHS = range(16, 257, 8)
_MOST_SEQUENCES = 65_535
"""The kernels lay batch × heads along an axis of the launch grid, which CUDA limits to this."""
_CHECKED_TOKENS = 150
"""These fill two of the library's chunks, and part of a third."""


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor | None,
    plain: Scan,
) -> tuple[Tensor, Tensor] | None:
    """Returns the outputs, in the dtype of `value`, and the last memory in fp32. With None, the caller uses `plain`.

    It takes the (batch, heads, tokens, width) tensors of a causal recurrence, whose padding is already zeroed.
    """
    if not gate.is_on_gpu(query) or query.shape[2] <= _FEW_TOKENS:
        return None
    if not IS_INSTALLED:
        if not torch.compiler.is_compiling():
            gate.say_once(_MISSING)
        return None
    return gate.outside_graphs(_scan, query, key, value, log_decay, beta, memory, plain)


def _scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor | None,
    plain: Scan,
) -> tuple[Tensor, Tensor] | None:
    (batch, heads), widths = query.shape[:2], (key.shape[-1], value.shape[-1])
    dtype = _kernel_dtype(query, key, value)
    if dtype is None:
        reason = "at full precision, which evaluation always has, since its kernels round to TF32"
    elif not all(width in _WIDTHS for width in widths):
        reason = f"at widths {widths[0]} and {widths[1]}: its kernels get multiples of 8 from 16 to 256"
    elif batch * heads > _MOST_SEQUENCES:
        reason = f"when batch × heads exceeds {_MOST_SEQUENCES:,}"
    elif query.shape != key.shape or query.shape[:3] != value.shape[:3]:
        reason = "when queries, keys and values are broadcast"
    else:
        reason = None
    if reason or dtype is None:
        gate.say_once(f"The recurrence does not use flash-linear-attention {reason}.")
        return None
    decay_width = 0 if log_decay is None else log_decay.shape[-1]
    precision = "bfloat16" if dtype == torch.bfloat16 else "tf32"
    names = _kernel_names(decay_width, beta is not None, dtype)
    for name, *stand_in in (names[start : start + 2] for start in range(len(names))):
        kernel, fast = (
            gate.Kernel(name, query.device, precision, heads, widths, decay_width),
            partial(_call, name, dtype),
        )
        if gate.is_trusted(kernel, partial(_run_both, kernel, fast, plain, decay_width, beta is not None), *stand_in):
            break
    else:
        return None
    if memory is None:  # Without one, the library would compile another kernel than the checked one.
        memory = value.new_zeros(batch, heads, *widths, dtype=torch.float32)
    output, memory = fast(query, key, value, log_decay, beta, memory)
    return output.to(value.dtype), memory


def _kernel_dtype(*tensors: Tensor) -> torch.dtype | None:
    """Chooses a dtype that is no coarser than the run's own products, or None if the kernels have none."""
    dtypes = {gate.autocast_dtype(tensors[0].device), *(x.dtype for x in tensors)}
    if torch.float64 in dtypes:
        return None
    if torch.bfloat16 in dtypes:
        return torch.bfloat16
    # Triton multiplies fp32 as TF32. That has the ten bits of fp16, whose range is too small for a long sum.
    return torch.float32 if torch.float16 in dtypes or gate.precision_of(torch.float32) == "tf32" else None


def _kernel_names(decay_width: int, has_beta: bool, dtype: torch.dtype) -> list[str]:
    """Lists the kernels that can compute this recurrence, from the fastest.

    A decay for each channel can stand for one for each head, whose kernels are refused on Hopper before Triton 3.7.1.
    """
    by_head, by_channel = ("chunk_gated_delta_rule", "chunk_kda") if has_beta else ("chunk_simple_gla", "chunk_gla")
    if decay_width > 1:
        return [by_channel]
    # chunk_delta_rule refuses fp32, so there a gated kernel runs with a decay of 1.
    return ["chunk_delta_rule"] if has_beta and not decay_width and dtype != torch.float32 else [by_head, by_channel]


def _call(
    name: str,
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor,
) -> tuple[Tensor, Tensor]:
    """Calls a kernel in the library's layout, which has tokens before heads and no axis for a gate of width 1."""
    if log_decay is None and name not in ("chunk_delta_rule", "chunk_simple_gla"):
        log_decay = query.new_zeros(1)
    gate_widths = {"g": key.shape[-1] if name in ("chunk_gla", "chunk_kda") else 1, "beta": 1}
    gates = {
        argument: x.float().expand(*query.shape[:3], gate_widths[argument]).transpose(1, 2).squeeze(-1)
        for argument, x in (("g", log_decay), ("beta", beta))
        if x is not None
    }
    q, k, v = (x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format) for x in (query, key, value))
    function = getattr(importlib.import_module("fla.ops"), name)
    with torch.autocast(query.device.type, enabled=False):
        output, memory = function(q, k, v, **gates, scale=1.0, initial_state=memory.float(), output_final_state=True)
    return output.transpose(1, 2), memory


def _run_both(
    kernel: gate.Kernel, fast: Scan, plain: Scan, decay_width: int, has_beta: bool
) -> tuple[gate.Results, gate.Results]:
    """Runs both forms, forward and backward, on inputs that depend on neither the data nor the step."""

    def results(form: Scan) -> gate.Results:
        inputs = _checked_inputs(kernel, decay_width, has_beta)
        leaves = {name: x.to(kernel.device).requires_grad_() for name, x in inputs.items() if x is not None}
        output, memory = form(*map(leaves.get, inputs))  # type: ignore[arg-type]
        return gate.with_gradients({"the output": output, "the last memory": memory}, leaves)

    with torch.inference_mode(False), torch.enable_grad():
        with full_precision(kernel.device):
            expected = results(plain)
        return results(fast), expected


def _checked_inputs(kernel: gate.Kernel, decay_width: int, has_beta: bool) -> dict[str, Tensor | None]:
    draw, shape = partial(gate.draw, torch.Generator().manual_seed(0)), (2, kernel.heads, _CHECKED_TOKENS)
    # One example remembers across chunks, and the other forgets within a few tokens.
    rates = torch.tensor([0.02, 0.5], dtype=torch.float32, device="cpu")[:, None, None, None]
    return {
        "the queries": draw(*shape, kernel.widths[0]),
        "the keys": F.normalize(draw(*shape, kernel.widths[0]), dim=-1).bfloat16().float(),
        "the values": draw(*shape, kernel.widths[1]),
        "the log decays": -rates * draw(*shape, decay_width).sigmoid() if decay_width else None,
        "β": 2 * draw(*shape, 1).sigmoid() if has_beta else None,
        "the first memory": draw(*shape[:2], *kernel.widths),
    }
