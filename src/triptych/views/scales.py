"""Chooses an axis's range and ticks, so that a page and a figure for a paper draw the same one."""

import math
from collections.abc import Collection
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

_PADDING = 0.05
_MOST_TICKS = 6


class Scale(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def place(self, value: float) -> float:
        """Says how far along the axis a value lies, from 0 to 1. One that is off the scale is put at its end."""
        value, warp = self.clipped(value), math.log if self.is_log else float
        return (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))

    def clipped(self, value: float) -> float:
        return min(max(value, self.low), self.high)


def linear_scale(values: Collection[float], intervals: int = 4) -> Scale:
    low, high = min(values, default=0), max(values, default=1)
    padding = _PADDING * (high - low if high - low > 1e-6 * abs(high) else abs(high) or 1)
    low, high = low - padding, high + padding
    ticks = MaxNLocator(intervals, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
    return Scale(low, high, {float(tick): _label(round(tick, 12) + 0) for tick in ticks if low <= tick <= high})


def log_scale(values: Collection[float]) -> Scale:
    """Puts a tick at each value if they are a few powers of two, as lengths are, and otherwise at round numbers."""
    ticks = sorted(set(values))
    padding = (ticks[-1] / ticks[0]) ** _PADDING if len(ticks) > 1 else 2
    low, high = ticks[0] / padding, ticks[-1] * padding
    if len(ticks) > _MOST_TICKS or not all(math.log2(tick / ticks[0]).is_integer() for tick in ticks):
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
        digits = (1,) if high / low > 300 else (1, 3) if high / low > 30 else (1, 2, 5)
        ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
        if len(ticks) < 2:
            ticks = [tick for tick in linear_scale(values, 3).ticks if low <= tick <= high]
    return Scale(low, high, {tick: _label(tick) for tick in ticks[:: len(ticks) // 7 + 1]}, is_log=True)


def _label(value: float) -> str:
    for size, suffix in ((1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size and not value % (size / 10):
            return f"{value / size:g}{suffix}".replace("-", "−")
    return f"{value:g}".replace("-", "−")
