"""Means over seeds, and paired differences from the first variant, with Student's 95% intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scipy import stats

from triptych.studies.plan import Trial
from triptych.training.evaluation import lower_is_better


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half of the interval. None for a single value."""


def estimate(values: Sequence[float]) -> Estimate | None:
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    error = statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(statistics.fmean(values), float(stats.t.ppf(0.975, len(values) - 1)) * error)


@dataclass(frozen=True)
class Comparison:
    config_name: str
    metric: str
    variant: str
    values: dict[int, float]
    """By seed."""
    baseline: "Comparison | None"
    parameters: int | None
    throughput: float | None
    unit: str
    examples: str
    """The fingerprint of what it was scored on."""

    @property
    def score(self) -> Estimate | None:
        return estimate(list(self.values.values()))

    @property
    def difference(self) -> Estimate | None:
        """Paired: runs of one seed share their batches and augmentation, so some of their noise cancels."""
        first = self.baseline.values if self.baseline else {}
        return estimate([value - first[seed] for seed, value in self.values.items() if seed in first])

    @property
    def verdict(self) -> str:
        difference = self.difference
        if not self.values:
            return "no finished run"
        if self.baseline is None:
            return "baseline"
        if difference is None or difference.margin is None:
            return "too few seeds to tell"
        if self.examples != self.baseline.examples:
            return "scored on other examples"
        if abs(difference.mean) <= difference.margin:
            return "within noise"
        return "better" if (difference.mean > 0) != lower_is_better(self.metric) else "worse"


def compare(trials: Sequence[Trial], split: str) -> list[Comparison]:
    """One comparison for each config, metric and variant, from the trials that are given as finished."""
    cells: dict[tuple[str, str], dict[str, list[Trial]]] = {}
    for trial in trials:
        for metric in trial.metrics:
            cells.setdefault((trial.config_name, f"{split}/{metric}"), {}).setdefault(trial.variant, []).append(trial)
    comparisons: list[Comparison] = []
    for (name, metric), variants in cells.items():
        baseline = None
        for variant, runs in variants.items():
            results = {run.seed: run.folder.read_results() for run in runs if run.is_finished}
            results = {seed: result for seed, result in results.items() if metric in result["metrics"]}
            values = {seed: result["metrics"][metric] for seed, result in results.items()}
            comparisons.append(
                Comparison(name, metric, variant, values, baseline, *_facts(list(results.values()), split))
            )
            baseline = baseline or comparisons[-1]
    return comparisons


def _facts(results: list[dict[str, Any]], split: str) -> tuple[int | None, float | None, str, str]:
    if not results:
        return None, None, "", ""
    training, fingerprint = results[0]["training"], results[0]["data"]["fingerprint"]
    rate = next(key for key in training if key.endswith("_per_second"))
    throughput = statistics.median(result["training"][rate] for result in results)
    examples = "".join(value for part, value in fingerprint.items() if part.endswith(split))
    return training["parameters"], throughput, rate.removesuffix("_per_second"), examples
