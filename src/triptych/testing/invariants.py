"""Defines the invariants that every attention step and mixer must keep, and a check for each."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.core import KeyValueCache, Visibility
from triptych.core.config import Kind
from triptych.errors import InputError
from triptych.testing.layers import Layer, MixerLayer
from triptych.testing.leaks import CAUSAL, SHORT, find_leak

EVERYWHERE: tuple[Kind, ...] = ("encoder", "decoder", "cross")
_BF16_TOLERANCE = 0.05
WINDOW = 2
CRASH = "crash"
"""An `Invariant` of this name stands for a crash, and its rule is the exception and its place."""


class Invariant(NamedTuple):
    name: str
    rule: str


class Violation(NamedTuple):
    """Records that a layer breaks an invariant, or that it crashed, which shows nothing about any invariant."""

    invariant: Invariant
    evidence: str = ""

    @property
    def verb(self) -> str:
        return "crashes with" if self.invariant.name == CRASH else "breaks"

    def __str__(self) -> str:
        name, rule = self.invariant
        text = rule if name == CRASH else f"{name}: {rule}"
        return f"{text} ({self.evidence})" if self.evidence else text


Pairs = Iterator[tuple[Tensor, Tensor]]
"""A check yields pairs of outputs that must be equal."""
Check = Callable[..., Pairs | str | None]
"""A check takes the layer and its inputs. It yields outputs to compare, or says what is wrong."""
Checks = dict[Invariant, tuple[Sequence[str], Check]]
"""Maps each invariant to the kinds of attention that must keep it, and to its check."""


def _split_point(x: Tensor) -> int:
    return x.shape[2] * 7 // 12


def _real_tokens(key: Tensor) -> Tensor:
    lengths = torch.tensor([_split_point(key), key.shape[2], 1])[: len(key), None]
    return (torch.arange(key.shape[2]) < lengths).to(key.device)


# Random draws depend on the shape. So a random step is only compared with itself on other inputs of the same shape.


def _batch_independence(step: Layer, *inputs: Tensor) -> Pairs:
    inputs = tuple(x if len(x) > 1 else torch.cat([x, x]) for x in inputs)
    for visibility in [CAUSAL] * ("decoder" in step.kinds) + [Visibility()] * (set(step.kinds) != {"decoder"}):
        (is_random, is_unseeded), first = step.randomness(*inputs, visibility), step(*inputs, visibility)[:1]
        if not is_unseeded:
            yield first, step(*(step.redrawn(x, 1, dim=0) for x in inputs), visibility)[:1]
        if not is_random:
            yield first, step(*(x[:1] for x in inputs), visibility)


def _padding_invariance(step: Layer, *inputs: Tensor) -> Pairs:
    visibility = Visibility(key_mask=(real := _real_tokens(inputs[0])))
    is_random, is_unseeded = step.randomness(*inputs, visibility)
    padded, kept = step(*inputs, visibility), real[:, None, :, None]
    if not is_unseeded:
        changed = step(*(x.where(kept, step.redrawn(x, 0)) for x in inputs), visibility)
        yield padded.where(kept, 0), changed.where(kept, 0)
    if is_random:
        return
    for row, length in enumerate(real.sum(1).tolist()):
        yield padded[None, row, :, :length], step(*(x[None, row, :, :length] for x in inputs), Visibility())


def _empty_row(step: Layer, *inputs: Tensor) -> Pairs:
    hidden = Visibility(torch.zeros_like(_real_tokens(inputs[0])))
    output = step(*inputs, hidden)
    yield output * (not step.randomness(*inputs, hidden)[0] or not step.module.training), torch.zeros(())


def _finite_empty_row(step: Layer, x: Tensor) -> Pairs:
    yield 0 * step(x, Visibility(torch.zeros_like(_real_tokens(x)))), torch.zeros(())


def _causality(step: Layer, *inputs: Tensor, tolerance: float | None = None) -> str | None:
    batch, _, length, _ = inputs[0].shape
    slowdown = 30 if tolerance else 1  # The caller gives a tolerance only in bf16, which a CPU runs slowly.
    cost = 4 * batch * step.core.heads * length**2 * (step.core.head_width + 25) * slowdown
    stepwise = partial(step.in_pieces, ends=range(1, length + 1))
    return find_leak(step, lambda *x: step(*x, CAUSAL), stepwise, inputs, cost, tolerance or step.tolerance)


def _causality_in_bf16(step: Layer, *inputs: Tensor) -> str | None:
    if not step.module.training or inputs[0].shape[2] <= 256:  # Up to here, bf16 holds each position exactly.
        return None
    with step.in_bf16(mixed=True):
        return _causality(step, *step.rounded(inputs, mixed=True), tolerance=_BF16_TOLERANCE)


def _cached_decoding(step: Layer, *inputs: Tensor) -> Pairs:
    if step.module.training or step.randomness(*inputs, CAUSAL)[0]:
        return
    # This decodes single tokens after a prompt, many tokens after a prompt, and single tokens from the start.
    # Each is compared with a full pass over the same prefix, so that a leak is not blamed on the cache too.
    cut, length = _split_point(inputs[0]), inputs[0].shape[2]
    for ends in (range(cut, min(cut + 4, length) + 1), (cut, length), range(1, min(4, length) + 1)):
        prefix = [x[:, :, : ends[-1]] for x in inputs]
        yield (
            step.run(partial(step.in_pieces, ends=ends), *prefix)[:, :, ends[-2] :],
            step(*prefix, CAUSAL)[:, :, ends[-2] :],
        )


def _row_selection(step: MixerLayer, x: Tensor) -> Pairs | str | None:
    if step.module.training or len(x) < 3 or step.randomness(x, CAUSAL)[0]:
        return None
    cut, pairs = _split_point(x), []
    for chosen in ([2, 0, 1], [2], [1, 1, 0, 2, 2]):
        rows = torch.tensor(chosen).to(x.device)

        def resumed(x: Tensor, rows: Tensor = rows) -> Tensor:
            step.in_pieces(x, ends=[cut], cache=(cache := KeyValueCache()))
            cache.select(rows)
            return step.in_pieces(x[rows], ends=[cut + 1], cache=cache)

        try:
            found = step.run(resumed, x)
        except InputError:
            return "the state still has its old rows"
        pairs.append((found, step.run(partial(step.in_pieces, ends=[cut, cut + 1]), x[rows])[:, :, cut:]))
    return iter(pairs)


def reach(step: Layer, x: Tensor, visibility: Visibility, source: int, target: int) -> float:
    """Measures how much the token at `source` changes the output at `target`."""
    changed = x.clone()
    changed[:, :, source] = step.draw(*x[:, :, source].shape)
    return float((step(x, visibility) - step(changed, visibility))[:, :, target].detach().abs().max())


def _window_edge(step: Layer, x: Tensor) -> str | None:
    near = Visibility(causal="decoder" in step.kinds)
    is_narrow = x.shape[2] > WINDOW and reach(step, x, near, 0, 1) and not reach(step, x, near, 0, WINDOW)
    return f"a window of {WINDOW} does not reach so far" if is_narrow else None


def _both_ways(step: Layer, x: Tensor) -> str | None:
    # A convolution may reach both ways by itself, and a decay may leave little of a far token.
    is_one_way = any(
        reach(step, x, Visibility(), 0, far) > 1e-3 and not reach(step, x, Visibility(), far, 0)
        for far in {1, min(x.shape[2], SHORT) - 1}
    )
    return "it ignores visibility.causal" if is_one_way else None


def _query_independence(step: Layer, query: Tensor, key: Tensor, value: Tensor) -> Pairs:
    query, rest = query[:, :, : _split_point(key)], (key, value, Visibility())
    (is_random, is_unseeded), together = step.randomness(query, *rest), step(query, *rest)
    if not is_unseeded:
        yield step(step.redrawn(query, 1), *rest)[:, :, :1], together[:, :, :1]
    if is_random:
        return
    for place in (0, -1):
        yield step(query[:, :, place, None], *rest), together[:, :, place, None]


def _outside_window(step: Layer, *inputs: Tensor) -> Pairs:
    near, cut = Visibility(window=WINDOW), _split_point(inputs[0])
    if isinstance(step, MixerLayer):  # It takes its window from the config.
        near = Visibility(causal="decoder" in step.kinds)
    if cut > WINDOW and not step.randomness(*inputs, near)[1]:
        expected = step(*inputs, near)
        yield (
            step(*(step.redrawn(x, cut) for x in inputs), near)[:, :, : cut - WINDOW],
            expected[:, :, : cut - WINDOW],
        )
        if (far := cut + WINDOW) < expected.shape[2]:
            earlier = [torch.cat([step.redrawn(x[:, :, :cut], 0), x[:, :, cut:]], dim=2) for x in inputs]
            yield step(*earlier, near)[:, :, far:], expected[:, :, far:]


def _visibilities(step: Layer, x: Tensor) -> list[Visibility]:
    padded = Visibility(key_mask=_real_tokens(x))
    return [CAUSAL] * ("decoder" in step.kinds) + [padded] * (set(step.kinds) != {"decoder"})


def _finite_gradients(step: Layer, *inputs: Tensor) -> str | None:
    if not step.module.training:
        return None
    empty = [Visibility(torch.zeros_like(_real_tokens(inputs[0])))] * (set(step.kinds) != {"decoder"})
    for visibility in _visibilities(step, inputs[0]) + empty:
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = step(*leaves, visibility)
        # An empty row whose output is not finite is another invariant's fault.
        if output.requires_grad and (output.isfinite().all() or not empty or visibility is not empty[0]):
            leaves += [parameter for parameter in step.module.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(output, leaves, step.draw(*output.shape), allow_unused=True)
            if not all(gradient is None or gradient.isfinite().all() for gradient in gradients):
                return "one is NaN or infinite"
    return None


def _runs_in_bf16(step: Layer, *inputs: Tensor) -> str | None:
    for visibility in _visibilities(step, inputs[0]):
        for precision in ("bf16-mixed", "bf16-true"):
            with step.in_bf16(mixed=precision == "bf16-mixed"):
                try:
                    output = step(*step.rounded(inputs, mixed=precision == "bf16-mixed"), visibility)
                except Exception as error:
                    error.add_note(f"under {precision}")
                    raise
            if not output.isfinite().all():
                return f"under {precision} the output is not finite"
    return None


CAUSALITY = Invariant("causality", "a later token changes an earlier output")
CAUSALITY_IN_BF16 = Invariant("causality in bf16", "a later token changes an earlier output")
UNUSED_WEIGHTS = Invariant("unused weights", "a weight that gets no gradient never learns")
WINDOWED = Invariant("window", "a key outside the window changes the output")
_SHARED: Checks = {
    Invariant("batch independence", "an example's output depends on the other examples"): (
        EVERYWHERE,
        _batch_independence,
    ),
    Invariant("padding invariance", "a padded example differs from the same one alone"): (
        ("encoder", "cross"),
        _padding_invariance,
    ),
    CAUSALITY: (("decoder",), _causality),
    CAUSALITY_IN_BF16: (("decoder",), _causality_in_bf16),
    Invariant("cached decoding", "the last queries alone differ from a full pass"): (("decoder",), _cached_decoding),
    Invariant("gradients", "they must be finite"): (EVERYWHERE, _finite_gradients),
    Invariant("bf16", "its outputs must be finite"): (EVERYWHERE, _runs_in_bf16),
}
STEP_CHECKS: Checks = _SHARED | {
    Invariant("empty rows", "a query that sees no key must give zeros"): (("encoder", "cross"), _empty_row),
    Invariant("cross-attention", "a query's output depends on the other queries"): (("cross",), _query_independence),
    WINDOWED: (EVERYWHERE, _outside_window),
}
MIXER_CHECKS: Checks = _SHARED | {
    Invariant("empty rows", "an example that is all padding must give finite outputs"): (
        ("encoder",),
        _finite_empty_row,
    ),
    Invariant("rows of the state", "reordering, dropping or repeating them changes the output"): (
        ("decoder",),
        _row_selection,
    ),
    Invariant("both ways", "in an encoder, a token must reach those before it too"): (("encoder",), _both_ways),
}
WINDOW_CHECKS: Checks = {
    WINDOWED: (EVERYWHERE, _outside_window),
    Invariant("window", "a key inside the window is hidden"): (EVERYWHERE, _window_edge),
    Invariant("window", "cached decoding differs from a full pass"): (("decoder",), _cached_decoding),
}
FOLLOW_FROM_A_LEAK = (_cached_decoding, _row_selection, _causality_in_bf16)
