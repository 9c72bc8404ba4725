"""Records what a study measured of each arm, as plain values. A report needs nothing else."""

import csv
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triptych.evaluation.scorer import Metric
from triptych.storage.config_files import flatten
from triptych.studies.arms import Arm, Trial
from triptych.studies.origin import without_folders
from triptych.studies.tuning import SOLVED, STILL_RISING, Search

Scores = dict[str, dict[int, float]]
"""Maps a metric and a seed to a score."""


@dataclass(frozen=True, kw_only=True)
class Record:
    config: str
    task: str = ""
    """Names the config without its size, in a study of several sizes."""
    size: float | None = None
    variant: str
    label: str
    """Reports show the variant under this name."""
    title: str = ""
    """Reports show the config under this name."""
    description: str = ""
    """Says in a sentence what the task is."""
    table: str = ""
    """Names the overview table that shows this record, if there are several."""
    is_control: bool = False
    must_see_attention: bool = True
    """If this is True, a control that is not clearly worse gets a warning. On a probe, the baseline may fail too."""
    split: str = "validation"
    compared: list[Metric]
    margins: dict[str, float] = field(default_factory=dict)
    """Maps a metric to the difference that was declared not to matter."""
    is_judged: bool = True
    """If this is False, the scores are only shown."""
    rounds: list[int] = field(default_factory=list)
    """Lists the numbers of seeds at which the study could have stopped."""
    series: list[Metric] = field(default_factory=list)
    """These metrics measure one score at several lengths."""
    scores: Scores
    rematches: dict[float, Scores] = field(default_factory=dict)
    """Holds the variant's scores at the other learning rates that its verdicts were checked at."""
    rematch_endings: dict[float, dict[int, str]] = field(default_factory=dict)
    """Holds the `endings` of those runs."""
    examples: str = ""
    """Identifies the examples that the variant was scored on."""
    vocabulary: str = ""
    """Identifies the variant's tokenizer."""
    failed_seeds: int = 0
    endings: dict[int, str] = field(default_factory=dict)
    """Says why each seed's run ended, if it trained until it was done."""
    steps: dict[int, int] = field(default_factory=dict)
    """Holds the steps that each of those runs took."""
    state_bytes: int | None = None
    """Holds the size of the decoding state, if the task is one of those that are plotted against it."""
    curve_metric: str = ""
    curves: dict[int, dict[int, float]] = field(default_factory=dict)
    """Holds `curve_metric` on validation data, by seed and step."""
    search: Search | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    """Holds the settings that differ from the baseline's."""
    parameters: int | None = None
    operations: int | None = None
    """Counts the floating-point operations of a typical run's training."""
    should_match: bool = False
    has_own_convolution: bool = False
    """Its mixer has a short convolution, besides any that the config gives to all."""
    throughput: float | None = None
    unit: str = ""
    leaks: list[str] = field(default_factory=list)
    broken_invariants: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    """Describes runs that fell back to the CPU, or used another kind of device than the config's other runs."""

    @property
    def task_title(self) -> str:
        """Gives the title without the size."""
        return (self.title or self.config).removesuffix(titled("", self.size))

    @property
    def solved(self) -> int | None:
        """Counts the seeds that solved the task, if it can be solved."""
        return list(self.endings.values()).count(SOLVED) if self.endings else None

    def is_still_improving(self, seeds: Sequence[int], rate: float | None = None) -> bool:
        """Tells whether a fifth or more of these seeds were still rising at the cap, so their mean is a lower bound.

        A `rate` names a rematch.
        """
        endings = self.endings if rate is None else self.rematch_endings.get(rate, {})
        return 0 < len(seeds) <= 5 * sum(endings.get(seed) == STILL_RISING for seed in seeds)


def record_arm(arm: Arm, baseline: Arm, trials: Sequence[Trial], finished: Sequence[Trial], split: str) -> Record:
    """Records the scores of the `finished` trials, and the leaks and broken invariants of all `trials`."""
    results = {trial.seed: trial.folder.read_results() for trial in finished}
    findings, curve_metric = [trial.folder.read_findings() for trial in trials], f"validation/{arm.tuned_by.name}"
    own, first = flatten(arm.config.settings), flatten(baseline.config.settings)
    endings = read_endings(finished)
    return Record(
        config=arm.config_name,
        task=arm.task,
        size=arm.size,
        title=titled(arm.task, arm.size),
        description=_description(arm),
        variant=arm.variant.name,
        label=arm.variant.label,
        is_control=arm.variant.is_control,
        split=split,
        compared=arm.compared,
        is_judged=arm.is_judged,
        margins=arm.margins,
        has_own_convolution=arm.has_own_convolution,
        endings=endings,
        steps={seed: results[seed]["training"]["steps"] for seed in endings},
        series=_series(arm),
        scores=read_scores(arm, finished, split),
        curve_metric=curve_metric,
        curves={trial.seed: _curve(trial, curve_metric) for trial in finished},
        changes={key: value for key, value in own.items() if value != first.get(key)},
        leaks=_distinct(findings, "leaks"),
        broken_invariants=_distinct(findings, "broken_invariants"),
        **_facts(list(results.values()), split, arm.scored_part),
    )


def titled(title: str, size: float | None) -> str:
    return f"{title}, size {size:g}" if size else title


def read_scores(arm: Arm, finished: Sequence[Trial], split: str) -> Scores:
    found = {trial.seed: trial.folder.read_results()["metrics"] for trial in finished}
    keys = {metric.name: f"{split}/{metric.name}" for metric in [*arm.compared, *_series(arm)]}
    return {name: {seed: own[key] for seed, own in found.items() if key in own} for name, key in keys.items()}


def read_endings(finished: Sequence[Trial]) -> dict[int, str]:
    found = {trial.seed: trial.folder.read_results()["training"].get("ending") for trial in finished}
    return {seed: ending for seed, ending in found.items() if ending}


def _description(arm: Arm) -> str:
    """Names the kind of task and its data, without this machine's folders."""
    paths = [str(path) for key, path in arm.config.flat.items() if re.fullmatch(r"data\.(\w+\.)?path", key) and path]
    data = ", ".join(f"“{Path(path).name if Path(path).is_absolute() else path}”" for path in paths)
    return f"The kind of task is “{without_folders(arm.config.task)}”{f', and its data is {data}' * bool(data)}."


def _series(arm: Arm) -> list[Metric]:
    return sorted((metric for metric in arm.metrics if metric.length), key=lambda metric: metric.length or ())


def _curve(trial: Trial, metric: str) -> dict[int, float]:
    if not trial.folder.metrics.is_file():
        return {}
    with trial.folder.metrics.open(newline="", encoding="utf-8") as file:
        return {int(row["step"]): float(row[metric]) for row in csv.DictReader(file) if row.get(metric)}


def _distinct(findings: list[dict[str, Any]], key: str) -> list[str]:
    """Returns each finding once, whatever the measurements in its brackets, which differ from seed to seed."""
    return list({text.partition(" (")[0]: text for found in findings for text in found.get(key, [])}.values())


def _facts(results: list[dict[str, Any]], split: str, scored_part: str) -> dict[str, Any]:
    if not results:
        return {}
    training, fingerprint = results[0]["training"], results[0]["data"]["fingerprint"]
    rate = next(key for key in training if key.endswith("_per_second"))
    counts = [count for result in results if (count := result["training"].get("operations"))]
    return {
        "parameters": training["parameters"],
        "operations": statistics.median_low(counts) if counts else None,
        "throughput": statistics.median(result["training"][rate] for result in results),
        "unit": rate.removesuffix("_per_second"),
        "examples": "".join(value for part, value in fingerprint.items() if part.endswith(split)) + scored_part,
        "vocabulary": "".join(value for part, value in fingerprint.items() if part.endswith("vocabulary")),
    }
