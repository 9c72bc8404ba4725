"""Gathers a report's curves: scores by compute, state, length and step, and costs by length."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from triptych.evaluation.scorer import Metric
from triptych.studies.cost import Cost
from triptych.studies.records import Record
from triptych.studies.report.columns import factor_of, metric_label, trained_metric
from triptych.views.curves import MOST_BANDS, Line, Panel

_MOST_STEPS = 120
"""A curve with more points is thinned, which keeps the files small."""


class Curves(NamedTuple):
    title: str
    caption: str
    panels: list[Panel]

    def has(self, label: str) -> bool:
        return any(label in panel.lines for panel in self.panels)


def curves_of(records: Sequence[Record], costs: Mapping[str, Cost]) -> dict[str, Curves]:
    """Maps the ending of each figure's file name to its curves."""
    sound = [record for record in records if not record.leaks]
    tasks = [[own for own in sound if own.config == config] for config in dict.fromkeys(own.config for own in sound)]
    judged, sized = [own for own in tasks if own[0].is_judged] or tasks, [own for own in sound if own.state_bytes]
    has_bands = len({own.label for own in sound}) <= MOST_BANDS
    band = f"A line is the mean over seeds{', and a band their range' * has_bands}."
    state = f"{band} Its points are these tasks: {'; '.join(dict.fromkeys(own.title or own.config for own in sized))}."
    stopped = " A run that has ended keeps its last score." * any(own.endings for own in sound)
    found = {
        "-scaling": Curves("Score by compute", f"Each point is a size. {band}", _by_compute(sound)),
        "-state": Curves("Score by the size of the state", state, [_by_state(sized)] if sized else []),
        "-lengths": Curves(
            "Score by length", f"Training is at the dotted line. {band}", list(filter(None, map(_by_length, judged)))
        ),
        "-learning": Curves("Learning curves", band + stopped, list(map(_learning, judged))),
        "-cost": Curves("Cost by length", "Both axes are logarithmic.", _cost_panels(costs)),
    }
    drawn = {name: own._replace(panels=[panel for panel in own.panels if panel.lines]) for name, own in found.items()}
    return {name: own for name, own in drawn.items() if own.panels}


def _lines(values: Mapping[str, Mapping[int, Iterable[float]]], factor: float = 1) -> dict[str, Line]:
    """Summarises each variant's seeds at each x as their mean and range."""
    lines = {}
    for label, own in values.items():
        found = {x: ys for x in sorted(own) if (ys := [factor * y for y in own[x] if math.isfinite(y)])}
        if found:
            summaries = ([summary(ys) for ys in found.values()] for summary in (statistics.fmean, min, max))
            lines[label] = Line(list(found), *summaries)
    return lines


def _learning(records: list[Record]) -> Panel:
    first = records[0]
    split, _, name = first.curve_metric.partition("/")
    measure = next((own for own in first.compared if own.name == name), Metric(name, higher_is_better=None))
    lines = _lines({own.label: _on_shared_steps(own.curves.values()) for own in records}, factor_of(measure))
    steps = [x for line in lines.values() for x in line.x]
    is_log = bool(first.endings and steps) and 0 < 20 * min(steps) < max(steps)  # Some end far sooner than others.
    return Panel(first.title, "step", f"{split} {metric_label(measure)}", lines, log_x=is_log)


def _on_shared_steps(curves: Iterable[Mapping[int, float]]) -> dict[int, list[float]]:
    """Gives every seed a score at every step, so that their mean does not jump when one of them ends."""
    finite = [sorted(point for point in curve.items() if math.isfinite(point[1])) for curve in curves]
    steps = sorted({step for curve in finite for step, _ in curve})
    steps = sorted({*steps[:: len(steps) // _MOST_STEPS + 1], *steps[-1:]})
    filled = [np.interp(steps, *np.transpose(curve)).tolist() for curve in finite if curve]
    return {step: [own[number] for own in filled] for number, step in enumerate(steps)}


def _by_length(records: list[Record]) -> Panel | None:
    first = records[0]
    if len(first.series) < 2 or not (trained := trained_metric(first)) or not trained.length:
        return None
    scores = {
        own.label: {
            metric.length[0]: own.scores.get(metric.name, {}).values() for metric in own.series if metric.length
        }
        for own in records
    }
    length, unit = trained.length
    label = f"{first.split} {metric_label(trained)}"
    return Panel(first.title, unit, label, _lines(scores, factor_of(trained)), log_x=True, mark=length)


def _by_compute(records: Sequence[Record]) -> list[Panel]:
    """Draws each score of each task that has several sizes."""
    panels, counted = [], [own for own in records if own.size and own.operations]
    for task in dict.fromkeys(own.task for own in counted):
        rungs = [own for own in counted if own.task == task]
        for measure in rungs[0].compared if len({own.size for own in rungs}) > 1 else []:
            scores = dict[str, dict[int, Iterable[float]]]()
            for own in rungs:
                scores.setdefault(own.label, {})[own.operations or 0] = own.scores.get(measure.name, {}).values()
            title = rungs[0].task_title + (" at {:,} {}".format(*measure.length) if measure.length else "")
            label, lines = f"{rungs[0].split} {metric_label(measure)}", _lines(scores, factor_of(measure))
            panels.append(Panel(title, "training FLOP", label, lines, log_x=True))
    return panels


def _by_state(records: list[Record]) -> Panel:
    """Draws each task's first score, with a line for each variant through the tasks."""
    measure, scores = records[0].compared[0], dict[str, dict[int, list[float]]]()
    for own in records:
        at_size = scores.setdefault(own.label, {}).setdefault(own.state_bytes or 0, [])
        at_size += own.scores.get(own.compared[0].name, {}).values()
    label = f"{records[0].split} {metric_label(measure)}"
    return Panel("", "decoding state, bytes", label, _lines(scores, factor_of(measure)), log_x=True)


def _cost_panels(costs: Mapping[str, Cost]) -> list[Panel]:
    panels = []
    for name, title, unit in [
        ("operations", "Operations", "FLOP a token"),
        ("state_bytes", "Decoding state", "bytes"),
        ("seconds", "Forward and backward pass", "seconds"),
        ("peak_bytes", "Peak memory of that pass", "bytes"),
    ]:
        values = {
            label: {length: [value] for length, value in zip(cost.lengths, getattr(cost, name), strict=True) if value}
            for label, cost in costs.items()
        }
        panels.append(Panel(title, "tokens", unit, _lines(values), log_x=True, log_y=True))
    return panels
