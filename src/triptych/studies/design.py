"""How a study compares its variants: the seeds, the split, the search and the sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triptych.errors import require
from triptych.runs.size import require_size
from triptych.studies.statistics import rounds_of
from triptych.studies.tuning import SEARCH_SEEDS
from triptych.studies.variants import MAX_RUNS


@dataclass(frozen=True, kw_only=True)
class Design:
    """Describes how the variants are compared."""

    seeds: int = 3
    """Every variant gets this many at first."""
    max_seeds: int | None = None
    """A comparison that is still open gets more, in rounds, up to this many."""
    split: str = "validation"
    metric: str | None = None
    margin: float | None = None
    baseline: str | None = None
    """Names the variant that the others are compared with, if that is not the first."""
    tune: Sequence[float] = ()
    """The search starts from these multiples of each config's own learning rate."""
    match: bool = False
    control: bool = False
    sizes: Sequence[float] = ()
    """Each config is trained at these sizes, and its variants are matched and compared within each."""

    def __post_init__(self) -> None:
        require(self.seeds >= 1, "--seeds must be at least 1.")
        is_budget = self.max_seeds is None or self.seeds <= self.max_seeds <= MAX_RUNS
        require(is_budget, f"--max_seeds must be from the first round's {self.seeds} to {MAX_RUNS:,}: see --seeds.")
        require(self.split in ("validation", "test"), f"split must be validation or test, not {self.split!r}.")
        require(self.margin is None or 0 < self.margin < math.inf, "--margin must be above 0.")
        require_grid(self.tune, "--tune")
        require_sizes(self.sizes, "--sizes")

    @property
    def rounds(self) -> list[int]:
        return rounds_of(self.seeds, self.max_seeds or self.seeds)

    def require_few_runs(self, arms: int) -> None:
        count = arms * (self.seeds + len(self.tune) * len(SEARCH_SEEDS))
        require(count <= MAX_RUNS, f"This study has {count:,} runs, past the limit of {MAX_RUNS:,}.")


def require_grid(factors: Sequence[float], name: str) -> None:
    is_grid = len(set(factors)) == len(factors) != 1 and all(0 < factor < math.inf for factor in factors)
    require(
        is_grid, f"{name} takes two or more different multiples of the learning rate, as in 0.3,1,3, or 1 for none."
    )


def require_sizes(sizes: Sequence[float], name: str) -> None:
    require(len({f"{size:g}" for size in sizes}) == len(sizes), f"{name} repeats a size.")
    for size in sizes:
        require_size(size, name)


def rungs(sizes: Sequence[float]) -> Sequence[float | None]:
    """Lists the sizes to plan, from the smallest. None leaves a config as it is."""
    return sorted(sizes) or [None]


def seed_budget(seeds: int | None, max_seeds: int | None, usual: tuple[int, int]) -> dict[str, Any]:
    """Fills in a design's `seeds` and `max_seeds` from the `usual` ones. `seeds` alone asks for exactly so many."""
    if seeds is not None:
        return {"seeds": seeds, "max_seeds": max_seeds}
    most = usual[1] if max_seeds is None else max_seeds
    require(most >= 1, "--max_seeds must be at least 1.")
    return {"seeds": min(usual[0], most), "max_seeds": most}
