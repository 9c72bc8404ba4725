"""The parts of the GPU check, and what they have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

PRESETS = ("translation", "vit", "documents", "language-model")
_RECURRENCES = ("linear", "decay", "gla", "delta", "gated-delta", "kda")
_LAYERS = ("linear", "gla", "mamba2", "delta", "gated_delta", "kda", "delta_product", "forgetting", "alibi", "window")

PARTS = {
    "core": ".core.checks",
    "kernels": ".kernels.checks",
    **{f"recurrence/{name}": ".fast_kernels.recurrences" for name in _RECURRENCES},
    **{f"flex/{name}": ".fast_kernels.flex_attention" for name in ("functions", "window", "image", "cached")},
    **{f"layers/{name}": ".layers.checks" for name in _LAYERS},
    "own-mixer": ".own_mixer.checks",
    **{f"quick-start/{preset}": ".quick_starts.checks" for preset in (*PRESETS, "joint")},
    **{f"precision/{preset}": ".training.precisions" for preset in PRESETS},
    **{f"compile/{preset}": ".training.compiling" for preset in PRESETS},
    "resume": ".training.resuming",
    **{f"devices/{strategy}": ".training.devices" for strategy in ("ddp", "fsdp2")},
    **{f"speed/{name}": ".speed.checks" for name in ("translation", "documents", "vit", "beam-search")},
}
"""A function takes the set-up and whatever follows the slash."""

Checks = dict[str, Callable[[], str]]
"""A check returns what it measured. It fails by raising."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Setup:
    device: str
    folder: Path
    """For runs. It is new for each command, so no check finds its work already done."""

    @property
    def is_rehearsal(self) -> bool:
        """On a CPU the same code runs at small sizes, which tests the checks and proves nothing of a GPU."""
        return self.device == "cpu"

    def some(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[:1] if self.is_rehearsal else items


class Failed(Exception):
    """A result is not what it should be."""


class Skipped(Exception):
    """This machine cannot run the check."""


def within(errors: dict[str, float], limit: float) -> str:
    """Describes the largest of the named errors, and fails if that is over the limit or NaN."""
    name = max(errors, key=lambda name: (errors[name] != errors[name], errors[name]))
    if not errors[name] <= limit:
        raise Failed(f"{name} is off by {errors[name]:.1e}, and the limit is {limit:.0e}")
    return f"off by {errors[name]:.1e} (limit {limit:.0e})"
