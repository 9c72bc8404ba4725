"""Searches the same learning rates for every variant, on validation data, with a seed that is not used again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triptych.evaluation.scorer import LOSS
from triptych.studies.plan import Arm, Trial

DEFAULT_FACTORS = (0.3, 1.0, 3.0)


def factors_of(tune: bool | Sequence[float] | None) -> Sequence[float]:
    return DEFAULT_FACTORS if tune is True else tuple(tune or ())


@dataclass(frozen=True)
class Search:
    metric: str
    scores: dict[float, float | None]
    """Maps each rate, from the lowest, to its score, or to None if training diverged."""
    best: float | None

    @property
    def edge(self) -> str | None:
        """Returns `lowest` or `highest`, if that rate is the best and scores better than its neighbour."""
        rates = list(self.scores)
        for side, (rate, neighbour) in {"lowest": rates[:2], "highest": rates[:-3:-1]}.items():
            if rate == self.best and self.scores[rate] != self.scores[neighbour]:
                return side
        return None


def search_trials(arm: Arm, factors: Sequence[float]) -> dict[float, Trial]:
    rates = sorted(float(f"{factor * arm.config.model.optimizer.lr:.6g}") for factor in factors)
    return {rate: arm.trial(0, rate, is_tested=False) for rate in rates}


def choose_rate(arm: Arm, trials: Mapping[float, Trial]) -> Search:
    """Chooses the learning rate by the metric that picks a run's best checkpoint.

    A tie goes to a rate inside the grid, since one at its edge may be a step from failing, and then to the loss.
    """
    name, sign = f"validation/{arm.tuned_by.name}", 1 if arm.tuned_by.higher_is_better else -1
    found = {rate: trial.folder.read_results().get("metrics", {}) for rate, trial in trials.items()}
    ranks = {
        rate: (sign * metrics[name], min(trials) < rate < max(trials), -metrics.get(f"validation/{LOSS.name}", 0))
        for rate, metrics in found.items()
        if math.isfinite(metrics.get(name, math.nan))
    }
    scores = {rate: found[rate][name] if rate in ranks else None for rate in trials}
    return Search(name, scores, max(ranks, key=ranks.__getitem__, default=None))
