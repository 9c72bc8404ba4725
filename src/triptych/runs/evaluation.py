"""Scoring a trained model on data: as a whole, and without each of its heads."""

import itertools
import logging
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from triptych._support.places import provenance
from triptych.data.reader import Example
from triptych.errors import listing, require
from triptych.evaluation.scorer import FEWEST_EXAMPLES, NO_WIDTH, Scorer, has_width, of_test, resampled_intervals
from triptych.inspection.heads import Head, survey_heads
from triptych.runs.evaluation_data import EvaluationData
from triptych.runs.leaks import describe_leaks
from triptych.storage.run_folder import FORMAT
from triptych.training.added_metrics import build_added_metrics

logger = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE = 1024
Scored = tuple[Scorer[Any, Any], list[Any]]
"""A scorer with its records."""


def build_scorer(data: EvaluationData, batch_size: int | None = None, **options: Any) -> Scorer[Any, Any]:
    """Builds the model's scorer, and refuses an option that could have no effect."""
    predictor, kind = data.predictor, data.predictor.spec.scorer_for(data.predictor.description)
    require(batch_size is None or batch_size >= 1, "--batch_size must be at least 1.")
    for name in options:
        require(name in kind.options_for(data), f"--{name} does not apply to this model of the {predictor.task} task.")
        # --max_length limits what a model writes, and --data.max_length what it reads.
        is_twice = name in data.given - {"max_length"}
        require(not is_twice, f"--{name} and --data.{name} are one setting: give only one of them.")
    predictor.check_options(options, shows_scores=False)
    scorer = kind(predictor, batch_size, **options)
    scorer.added_metrics = build_added_metrics(data.added_metrics, kind, predictor.description)
    return scorer


def evaluate_model(scorer: Scorer[Any, Any], data: EvaluationData) -> dict[str, Any]:
    """Gives the metrics, their intervals and whatever else the task reports, in the shape of results.json."""
    records = build_records(scorer, data.noting_groups(scorer.prepare(data.counting_overlap(data.examples()))))
    require(records, f"{data.facts['path']} holds no examples to score.")
    evaluation, report = scorer.evaluation(records), scorer.report(records, data)
    intervals = of_test(report.pop("intervals"))
    if flat := [name for name, interval in intervals.items() if not has_width(interval)]:
        logger.warning(f"No interval is given for {listing(flat)}: {NO_WIDTH}.")
    if len(flat) < len(intervals):
        warn_if_few(data.facts.get("groups", len(records)), data.groups)
    changing = {name: value for name, value in scorer.chosen.items() if name != "no_baseline"}
    leaks = data.folder.read_findings().get("leaks", [])
    if leaks:
        logger.warning(describe_leaks(leaks))
    return {
        "format": FORMAT,
        "task": scorer.predictor.task,
        "metrics": evaluation.named("test"),
        "intervals": {name: interval for name, interval in intervals.items() if name not in flat},
        **evaluation.details("test"),
        **report,
        **(_compared(scorer, records, data) if data.changes else {}),
        **({"options": changing} if changing else {}),
        **({"leaks": leaks} if leaks else {}),
        "data": data.facts | {"examples": len(records)} | report.get("data", {}),
        "seed": data.folder.read_results().get("seed"),
        **provenance(),
    }


def warn_if_few(count: int, groups: np.ndarray | None) -> None:
    if count < FEWEST_EXAMPLES:
        unit = "examples" if groups is None else "groups"
        logger.warning(f"With so few {unit}, the intervals are narrower than the real uncertainty.")


def _compared(scorer: Scorer[Any, Any], records: list[Any], data: EvaluationData) -> dict[str, Any]:
    logger.info("Scoring the unchanged model.")
    other = type(scorer)(data.unchanged, scorer.batch_size, **scorer.chosen)
    other.predictor.warns, other.added_metrics = False, scorer.added_metrics
    others = build_records(other, other.prepare(data.examples(quietly=True)))
    differences = paired_differences((scorer, records), (other, others), data.groups)
    unchanged = of_test(other.evaluation(others).metrics)
    return {"changes": data.changes, "unchanged": unchanged, "differences": of_test(differences)}


def paired_differences(new: Scored, old: Scored, groups: np.ndarray | None) -> dict[str, Any]:
    """Compares two models on the same examples. Both get the same resamples, so what they share adds no noise."""
    after, before = (scorer.evaluation(records).metrics for scorer, records in (new, old))
    measures = [scorer.resampler(records) for scorer, records in (new, old)]

    def difference(rows: np.ndarray) -> dict[str, float]:
        ours, theirs = (measure(rows) for measure in measures)
        return {name: ours[name] - theirs[name] for name in ours.keys() & theirs.keys()}

    intervals = resampled_intervals(len(new[1]), difference, groups)
    return {
        name: {"difference": value - before[name], "interval": found if found and has_width(found) else None}
        for name, value in after.items()
        if name in before
        for found in [intervals.get(name)]
    }


def sample_examples(data: EvaluationData, count: int) -> list[Example]:
    """Draws the same random examples each time, and never holds more than `count` of them."""
    generator, kept = random.Random(0), list[Example]()
    for seen, example in enumerate(data.examples()):
        if seen < count:
            kept.append(example)
        elif (place := generator.randrange(seen + 1)) < count:
            kept[place] = example
    require(kept, f"{data.facts['path']} holds no examples.")
    return kept


def survey(scorer: Scorer[Any, Any], examples: list[Example]) -> tuple[list[Head], dict[str, float]]:
    """Measures each head and what is lost without it. It also gives the headline metrics with every head on."""
    logger.info(f"Scoring {len(examples):,} examples once for each head.")
    prepared = list(scorer.prepare(examples))

    def score() -> dict[str, float]:
        scores = scorer.score(build_records(scorer, prepared))
        scorer.predictor.warns = False  # The later passes would repeat the first one's warnings.
        return {metric.name: scores[metric.name] for metric in scorer.headline}

    return survey_heads(scorer.predictor, map(scorer.subject, prepared), score)


def build_records(scorer: Scorer[Any, Any], examples: Iterable[Example]) -> list[Any]:
    remaining = iter(examples)
    chunks = iter(lambda: list(itertools.islice(remaining, _EXAMPLES_AT_ONCE)), [])
    return [record for chunk in chunks for record in scorer.records(chunk)]
