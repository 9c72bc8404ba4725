"""Checks for an attention class of your own. A leak trains well, and the loss even looks good, so run them first."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triptych.core import CoreConfig, Visibility
from triptych.core.config import CustomAttention, Kind
from triptych.core.custom import find_class
from triptych.core.multihead import step_output
from triptych.core.relative_positions import Alibi
from triptych.errors import InputError, listing, require

_BATCH, _TOKENS, _CUT = 3, 12, 7

Step = Callable[[Tensor, Tensor, Tensor, Visibility], Tensor]
Check = Callable[[Step, Tensor, Tensor, Tensor], Iterator[tuple[Tensor, Tensor]]]
"""Gives pairs of outputs that must be equal."""


def check_attention(
    attention: type[nn.Module] | str,
    args: dict[str, Any] | None = None,
    *,
    core: CoreConfig | None = None,
    kinds: Sequence[Kind] = ("encoder", "decoder", "cross"),
    tolerance: float = 1e-4,
) -> None:
    """Raises an AssertionError that names each invariant which the class, or "FILE.py:Class", breaks.

    `kinds` leaves out the checks for places where it is not used. The window and the position bias are checked if
    `core` has them.
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds  # type: ignore[list-item]
    require(kinds and set(kinds) <= set(_EVERYWHERE), f"kinds takes some of {listing(_EVERYWHERE)}, not {kinds}.")
    kind = find_class(CustomAttention(source=attention)) if isinstance(attention, str) else attention
    try:
        failures = broken_invariants(kind, args or {}, core or CoreConfig(width=32, heads=4), kinds, tolerance)
    except InputError as error:
        raise AssertionError(str(error)) from error
    if failures:
        raise AssertionError(f"{kind.__name__} breaks:\n" + "\n".join(f"- {failure}" for failure in failures))


def broken_invariants(
    kind: type[nn.Module], args: dict[str, Any], core: CoreConfig, kinds: Collection[str], tolerance: float = 1e-4
) -> list[str]:
    """An output of the wrong shape leaves nothing to check, and is an InputError."""
    checks = {name: check for name, (used_in, check) in _CHECKS.items() if set(used_in) & set(kinds)}
    if core.window is not None and set(kinds) != {"cross"}:
        checks["window: a key outside the window changes the output"] = _window
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        module = kind(core, **args).eval()
        for parameter in module.parameters():  # A part that starts at zero would hide its faults.
            parameter.add_(0.3 * torch.randn_like(parameter))

        def step(*inputs: Any) -> Tensor:
            output = step_output(module(*inputs))
            found, wanted = tuple(output.shape), tuple(inputs[0].shape)
            require(found == wanted, f"{kind.__name__}'s output has the shape {found}, and not the queries', {wanted}.")
            return output

        inputs = torch.randn(3, _BATCH, core.heads, _TOKENS, core.head_width).unbind()
        failures = [
            f"{name} ({fault})" for name, check in checks.items() if (fault := _fault(check, step, inputs, tolerance))
        ]
        if core.positions in ("alibi", "relative") and set(kinds) != {"cross"} and not failures:
            biased = Visibility(position_bias=Alibi(core))
            if torch.equal(step(*inputs, biased), step(*inputs, Visibility())):
                failures.append("position bias: it is ignored")
    return failures


def _fault(check: Check, step: Step, inputs: Sequence[Tensor], tolerance: float) -> str | None:
    try:
        gap = torch.stack([(found - expected).abs().max() for found, expected in check(step, *inputs)]).max()
    except InputError:
        raise
    except Exception as error:
        return f"it raised {error!r}"
    return "the output is NaN" if gap.isnan() else f"by up to {gap:.2g}" if gap > tolerance else None


def _redrawn(x: Tensor) -> Tensor:
    return torch.cat([x[:, :, :_CUT], 3 * torch.randn_like(x[:, :, _CUT:])], dim=2)


def _batch(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    yield step(query, key, value, Visibility())[:1], step(query[:1], key[:1], value[:1], Visibility())


def _padding(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    lengths = torch.tensor([_CUT, _TOKENS, 1])
    padded = step(query, key, value, Visibility(key_mask=torch.arange(_TOKENS) < lengths[:, None]))
    for row, length in enumerate(lengths.tolist()):
        alone = [x[None, row, :, :length] for x in (query, key, value)]
        yield padded[None, row, :, :length], step(alone[0], alone[1], alone[2], Visibility())


def _empty_row(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    yield step(query, key, value, Visibility(torch.zeros(_BATCH, _TOKENS, dtype=torch.bool))), torch.zeros(())


def _future(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    causal = Visibility(causal=True)
    changed = step(_redrawn(query), _redrawn(key), _redrawn(value), causal)
    yield changed[:, :, :_CUT], step(query, key, value, causal)[:, :, :_CUT]


def _cache(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    causal = Visibility(causal=True)
    # Against the same prefix without a cache, so that a future leak is not blamed on the cache too.
    for start, end in ((_CUT, _CUT + 1), (_CUT, _TOKENS)):
        keys, values = key[:, :, :end], value[:, :, :end]
        yield (
            step(query[:, :, start:end], keys, values, causal),
            step(query[:, :, :end], keys, values, causal)[:, :, start:],
        )


def _cross(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    together = step(query[:, :, :_CUT], key, value, Visibility())
    for place in (0, _CUT - 1):
        yield step(query[:, :, place, None], key, value, Visibility()), together[:, :, place, None]


def _window(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    near = Visibility(window=2)
    yield (
        step(query, _redrawn(key), _redrawn(value), near)[:, :, : _CUT - 2],
        step(query, key, value, near)[:, :, : _CUT - 2],
    )


_EVERYWHERE = ("encoder", "decoder", "cross")
_CHECKS: dict[str, tuple[Sequence[str], Check]] = {
    "batch independence: an example's output depends on the other examples": (_EVERYWHERE, _batch),
    "padding invariance: a padded example differs from the same one alone": (("encoder", "cross"), _padding),
    "empty rows: a query that sees no key must give zeros": (("encoder", "cross"), _empty_row),
    "causality: a later token changes an earlier output": (("decoder",), _future),
    "cached decoding: the last queries alone differ from a full pass": (("decoder",), _cache),
    "cross-attention: a query's output depends on the other queries": (("cross",), _cross),
}
