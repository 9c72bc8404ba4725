"""Checks your own step, mixer or whole network. Run the checks first, since a model that leaks seems to train well."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triptych._support.plugins import Plugin
from triptych.core import CoreConfig
from triptych.core.config import Kind
from triptych.core.mixers import MIXERS
from triptych.errors import InputError, listing, require
from triptych.testing.checker import LENGTHS, broken_invariants
from triptych.testing.invariants import EVERYWHERE
from triptych.testing.leaks import network_leaks

__all__ = ["check_attention", "network_leaks"]


def check_attention(
    attention: type[nn.Module] | Callable[..., Tensor] | str,
    args: dict[str, Any] | None = None,
    *,
    core: CoreConfig | None = None,
    kinds: Sequence[Kind] = EVERYWHERE,
    tolerance: float = 1e-4,
    length: int = LENGTHS[-1],
    device: torch.device | str | None = None,
    reference: Callable[..., Any] | None = None,
) -> None:
    """Raises an AssertionError that names each invariant which a step, mixer, score_mod or mask_mod breaks.

    It may also be given as "FILE.py:Name", or as a built-in mixer's name. `kinds` leaves out the checks for places
    where it is not used. A step's window and biases are checked if `core` has them, and a mixer's if it
    honours them. `length` is the longest input. The checks run on `device`, or else on the CPU unless the class needs
    a GPU.

    `reference` is a slow form to compare outputs and gradients with. It takes the module, and then the arguments of its
    `forward` up to the visibility. A crash is listed apart from the invariants, with the line that raised it.
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds  # type: ignore[list-item]
    require(kinds and set(kinds) <= set(EVERYWHERE), f"kinds takes some of {listing(EVERYWHERE)}, not {kinds}.")
    require(length >= 2, f"length must be at least 2, not {length}.")
    require(reference is None or callable(reference), f"reference must be a function, not {reference!r}.")
    found = MIXERS.get(attention) or Plugin(source=attention).find() if isinstance(attention, str) else attention
    core = core or CoreConfig(width=32, heads=4)
    place = None if device is None else torch.device(device)
    try:
        failures = broken_invariants(
            found,
            args or {},
            core,
            kinds,
            tolerance,
            length=length,
            every_option=True,
            device=place,
            reference=reference,
        )
    except InputError as error:
        raise AssertionError(str(error)) from error
    lines = []
    for verb in sorted({failure.verb for failure in failures}):
        lines += [f"{found.__name__} {verb}:", *(f"- {failure}" for failure in failures if failure.verb == verb)]
    if lines:
        raise AssertionError("\n".join(lines))
