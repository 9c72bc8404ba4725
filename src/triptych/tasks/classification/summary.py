"""The classes of data that has been read, or its number to predict, and what the user should know of them."""

import shlex
from typing import Any

import numpy as np

from triptych.data.corpus import Corpus, CorpusFacts
from triptych.errors import listing, require
from triptych.tasks.classification.classes import Classes, label_key
from triptych.tasks.classification.reader import ClassificationReader

_IMBALANCE = 5
_MARKS = (-9999, -999, -99, -9, 99, 999, 9999, 99999)
_FAR_OUT = 20
"""A target this many interquartile ranges from the median is warned of."""


def describe_classes(
    reader: ClassificationReader[Any], corpus: Corpus, facts: CorpusFacts
) -> tuple[Classes, dict[str, Any]]:
    """Returns the classes, and what the data's summary says of them."""
    if name := reader.labels.quantity:
        return _describe_quantity(name, reader, corpus)
    labels, multilabel = reader.labels.in_order(), reader.labels.multilabel
    keys = list(map(label_key, labels))
    counts = {split: [found.get(key, 0) for key in keys] for split, found in facts.label_counts.items()}
    # A carved split has every large class, so only a split that came with the data can reveal a missing one.
    held_out = next(
        (split for split in ("test", "validation") if split not in facts.carved and len(corpus.splits[split])), None
    )
    if held_out and (absent := [key for key, count in zip(keys, counts[held_out], strict=True) if not count]):
        reader.report.warn(
            f"There are no {held_out} examples of {listing(absent, 6)}. To leave out what is not a class, set "
            f"--data.exclude_classes {shlex.quote(','.join(absent[:6]))}."
        )
    most, fewest = max(counts["train"]), min(counts["train"])
    if most >= _IMBALANCE * fewest:
        reader.report.found(f"classes of {fewest:,} to {most:,} training examples (see --model.class_weights)")
    classes = Classes(labels, counts["train"], len(corpus.splits["train"]), multilabel)
    return classes, {"labels": labels, "label_counts": counts, "multilabel": multilabel}


def _describe_quantity(name: str, reader: ClassificationReader[Any], corpus: Corpus) -> tuple[Classes, dict[str, Any]]:
    every = np.fromiter((float(key) for (key,) in corpus.stream("target")), np.float64)
    values, path = every[corpus.splits["train"]], reader.options.path
    lower, median, upper = np.percentile(values, [25, 50, 75])
    row = np.abs(every - median).argmax()
    farthest = f"{corpus.take('place', [row])[0]}: its target of {every[row]:g} is"
    if len(every) > 10 and every.min() >= 0 and median > 0 and np.isclose(2 * every[row], every.sum()):
        reader.reading.unsettled(f"{farthest} the sum of all the others. Remove that row of totals.")
    elif not reader.options.regression and (mark := _mark_of_no_value(every)) is not None:
        reader.reading.unsettled(
            f"{path}: the target {mark:g} lies far from all the others, and may mean that there is none. To leave "
            f"those rows out, set --data.exclude_classes={mark:g}, spelt as there, or else --data.regression true."
        )
    elif abs(every[row] - median) > _FAR_OUT * (upper - lower) > 0:
        reader.report.warn(f"{farthest} far from the median of {median:g}, and will rule the squared error.")
    low, high, mean, deviation = (float(measure(values)) for measure in (np.min, np.max, np.mean, np.std))
    require(low < high, f"{path}: every training target is {low:g}, so there is nothing to learn.")
    require(1e-30 < deviation < 1e30, f"{path}: its targets differ by about {deviation:g}. Give them in other units.")
    target = {"name": name, "mean": mean, "deviation": deviation, "lowest": low, "highest": high}
    notation = reader.labels.decimal, reader.labels.unit
    return Classes([name], [len(values)], len(values), False, (mean, deviation), *notation), {"target": target}


def _mark_of_no_value(values: np.ndarray) -> float | None:
    """Finds a value such as -999 that recurs, and is farther from the others than those are from each other."""
    for mark in _MARKS:
        others = values[values != mark]
        if 0 < len(others) < len(values) - 1 and np.abs(others - mark).min() > np.ptp(others):
            return mark
    return None
