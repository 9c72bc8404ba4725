"""Decodes one token of a built-in recurrent mixer, with a single kernel for everything between its projections.

One token is so little work that each call of torch costs more than its arithmetic. The plain form is the rest of the
mixer's `forward`. It runs whenever a subclass, a hook or an option could make the layer compute anything else.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from triptych._support.private_torch import is_untouched
from triptych.core.cache import State
from triptych.core.config import CoreConfig
from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import blocks, loop
from triptych.core.kernels.compiler.functions import exp, sigmoid, softplus, sqrt
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import columns_of, copy, total
from triptych.core.kernels.compiler.values import Value, maximum
from triptych.core.kernels.fused import suits_kernel
from triptych.core.kernels.norm import Form, normalise_row
from triptych.core.kernels.recurrence import WIDEST, Memory, Token
from triptych.core.visibility import Visibility
from triptych.errors import require


class _Layout(NamedTuple):
    rule: Literal["gla", "mamba2", "delta"]
    heads: int
    keys: int
    values: int
    projections: tuple[int, ...]
    """Holds the width of each projection that goes through the convolution."""
    taps: int


class TokenDecoder:
    """Belongs to one layer, and notes the parts that the layer was built with."""

    def __init__(
        self,
        layer: Any,
        core: CoreConfig,
        rule: Literal["gla", "mamba2", "delta"],
        projections: list[int],
        widths: tuple[int, int] | None = None,
    ) -> None:
        """`widths` are those of a head's keys and values, if they differ from the config's."""
        self.layout: _Layout | None = None
        widths = widths or (core.head_width, core.head_width)
        has_options = core.positions == "rotary" or core.qk_norm or core.key_value_heads not in (None, core.heads)
        if not type(layer).__module__.startswith("triptych.") or has_options:
            return
        if layer.kind != "decoder" or max(widths) > WIDEST:
            return
        self.parts: dict[str, Any] = {
            name: part for name, part in layer.named_children() if not isinstance(part, nn.Linear)
        }
        self.step, self.norm = layer.step, layer.norm
        self.convolution: Any = self.parts.get("convolution")
        self.decay = self.parts.get("decay")
        taps = self.convolution.size if self.convolution else 0
        self.layout = _Layout(rule, core.heads, *widths, tuple(projections), taps)

    def takes(self, layer: nn.Module, x: Tensor, visibility: Visibility, state: State | None) -> bool:
        if not state or not self.layout or x.shape[1] != 1 or torch.is_grad_enabled() or self.step.is_explicit:
            return False
        is_plain = visibility.causal and visibility.key_mask is None and suits_kernel(x, self.norm.weight)
        return is_plain and is_untouched(layer, self.parts)

    def __call__(
        self,
        projections: list[Tensor],
        decay: Tensor | None,
        beta: Tensor | None,
        gate: Tensor,
        state: Any,
        gain: float = 1.0,
    ) -> Tensor:
        """Takes the layer's projections of the token, which include its gates' logits. Returns the normalised heads.

        `gain` multiplies β for the delta rule, and the log gates for GLA.
        """
        assert self.layout
        layout, convolution, memory = self.layout, self.convolution, state[self.step]
        rows, (_, heads, keys, values, widths, taps, *_) = memory.shape[0], layout
        history = state[convolution] if taps else None
        decays = heads * keys if layout.rule == "gla" else heads
        sizes = zip((*projections, decay, beta, gate), (*widths, decays, heads, heads * values), strict=True)
        fits = memory.shape[1:] == (heads, keys, values) and all(x is None or x.shape == (rows, 1, n) for x, n in sizes)
        require(fits and (not taps or history.shape == (rows, taps - 1, sum(widths))), "The state is of another batch.")  # type: ignore[union-attr]
        output, state[self.step] = projections[0].new_empty(rows, 1, heads * values), memory.new_empty(memory.shape)
        filter_: tuple[Tensor | None, ...] = None, None, None, None
        if history is not None:
            state[convolution] = history.new_empty(history.shape)
            filter_ = convolution.weight, convolution.bias, history, state[convolution]
        rates = (None, None) if self.decay is None else (self.decay.log_rate, self.decay.step_bias)
        gates = decay, beta, *rates, self.step.skip_weights(), float(self.step.fastest_decay), float(gain)
        tensors = memory, state[self.step], self.norm.weight, gate, output, *filter_, *gates, *projections
        _decode(rows, heads * keys * values, *tensors, layout=layout, norm=self.norm.form)
        return output


@Kernel
def _decode(
    items: Iterator[Value],
    memories: Array,
    new_memories: Array,
    norm_weight: Array,
    gate: Array,
    output: Array,
    *rest: Any,
    layout: _Layout,
    norm: Form,
) -> None:
    filter_, gates, projections = rest[:4], rest[4:11], rest[11:]
    _, heads, keys, values, widths, *_ = layout
    channels, read, memory = scratch(sum(widths)), scratch(heads * values), Memory(keys, values)
    for row in items:
        for number, (projection, width) in enumerate(zip(projections, widths, strict=True)):
            for start, size in blocks(width):
                channels[sum(widths[:number]) + start].store(projection[row, 0, start].load(size))
        if layout.rule != "gla":
            _convolve(channels, row, *filter_, layout=layout)
        for head in loop(heads):
            copy(memory.matrix, memories[row, head], keys, values)
            memory.advance(_token(channels, row, head, *gates, layout=layout), read.at(head * values))
            copy(new_memories[row, head], memory.matrix, keys, values)
        width = heads * values if layout.rule == "mamba2" else values
        for start in loop(0, heads * values, width):
            part, own_gate = read.at(start), gate[row, 0].at(start)
            normalise_row(part, part, norm_weight, None, own_gate, output[row, 0].at(start), norm, width)


def _convolve(channels: Array, row: Value, *filter_: Any, layout: _Layout) -> None:
    """Applies the convolution, if there is one, and SiLU in place. The token joins the history."""
    (weight, bias, history, new_history), taps = filter_, layout.taps
    for start, size in blocks(sum(layout.projections)):
        value = channels[start].load(size)
        if taps:
            window = [*(history[row, tap, start].load(size) for tap in range(taps - 1)), value]
            for tap, kept in enumerate(window[1:]):
                new_history[row, tap, start].store(kept)
            weights = columns_of(weight.at(start), size, taps)
            value = total([tap * x for tap, x in zip(weights, window, strict=True)])
            value = value if bias is None else value + bias[start].load(size)
        channels[start].store(value * sigmoid(value))


def _token(channels: Array, row: Value, head: Value, *gates: Any, layout: _Layout) -> Token:
    (logits, beta, log_rate, step_bias, skip, fastest, gain), (rule, heads, keys, values, *_) = gates, layout
    decay = None
    if rule == "gla":
        decay = exp(maximum(-softplus(-logits[row, 0, head * keys].load(keys)) * gain, fastest))
    elif logits is not None:
        step = softplus(logits[row, 0, head].load() + step_bias[head].load())
        decay = exp(maximum(-exp(log_rate[head].load()) * step, fastest))
    if rule == "mamba2":
        key, query = (channels[heads * values + n * keys].load(keys) for n in range(2))
        return Token(query, key * step, channels.at(head * values), decay, skip=skip[head].load())
    query, key = (channels[(head + n * heads) * keys].load(keys) for n in range(2))
    value = channels.at(2 * heads * keys + head * values)
    if rule == "gla":
        return Token(query * keys**-0.5, key, value, decay)
    query, key = (x / sqrt((x * x).sum() + 1e-6) for x in (query, key))
    return Token(query * keys**-0.5, key, value, decay, sigmoid(beta[row, 0, head].load()) * gain)
