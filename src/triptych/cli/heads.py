import json
import logging
from dataclasses import asdict
from functools import partial
from typing import Any

from triptych._support.terminal import print_table
from triptych.cli.diagnostics import diagnostics_parser, open_examples, open_model, save_picture, source_of
from triptych.errors import require
from triptych.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = diagnostics_parser(
        "heads", "Gives each head's entropy, distance and pattern, and what is lost without it."
    )
    options, overrides = parser.parse_with_data_options(arguments)
    model = open_model(options, "heads")

    from triptych.inspection.heads import pattern_scores
    from triptych.views.trust import heads_figure

    has_data = overrides or options.examples or RunFolder(options.run).config.is_file()
    if (options.examples == 0 or not has_data) and (patterns := pattern_scores(model)):
        require(not overrides, "--examples 0 reads no data, so the --data options would have no effect.")
        heads = [{"kind": "decoder", **place} for place in _by_head(patterns).values()]
        if options.json:
            print(json.dumps({"heads": heads}))
        else:
            rows = [[head["layer"], head["head"], *(f"{head[name]:.2f}" for name in patterns)] for head in heads]
            print_table(["layer", "head", *patterns], rows, "On repeated random tokens")
        figure = heads_figure([], "", patterns)
    else:
        require(options.examples != 0, "--examples must be at least 1: only a language model's heads need no data.")
        figure = _survey(options, *open_examples(options, model, overrides))
    logger.info(f"Heatmaps: {save_picture(figure, options)}")


def _survey(options: Any, data: Any, examples: list[Any]) -> Any:
    """Prints what is measured for each head on the examples, and returns the figure that shows it."""
    from triptych.evaluation.scorer import format_score
    from triptych.inspection.heads import pattern_scores
    from triptych.runs.evaluation import survey
    from triptych.views.trust import heads_figure

    scorer = data.predictor.spec.scorer_for(data.predictor.description)(data.predictor, quick=True)
    (heads, metrics), patterns = survey(scorer, examples), pattern_scores(data.predictor)
    facts, scored = data.facts | {"examples": len(examples)}, _by_head(patterns)
    if options.json:
        listed = [asdict(head) | scored.get((head.layer, head.head), {}) for head in heads]
        print(json.dumps({"metrics": metrics, "heads": listed, "data": facts}, ensure_ascii=False))
    else:
        rows, show = [], partial(format_score, scorer.headline)
        for head in heads:
            distance = "" if head.distance is None else f"{head.distance:.1f}"
            changes = ["+" * (change > 0) + show(name, change) for name, change in head.change.items()]
            own = [f"{scored[head.layer, head.head][name]:.2f}" for name in patterns]
            rows.append([head.kind, head.layer, head.head, f"{head.entropy:.2f}", distance, *changes, *own])
        scores = ", ".join(f"{name} {show(name, value)}" for name, value in metrics.items())
        header = [
            "kind",
            "layer",
            "head",
            "entropy",
            "distance",
            *(f"{name} without it" for name in metrics),
            *patterns,
        ]
        print_table(header, rows, f"{len(examples):,} examples of {source_of(facts)}: {scores}")
    return heads_figure(heads, next(iter(metrics)), patterns, lower_is_better=not scorer.headline[0].higher_is_better)


def _by_head(patterns: dict[str, Any]) -> dict[tuple[int, int], dict[str, Any]]:
    from triptych.inspection.layer_tables import cells

    found: dict[tuple[int, int], dict[str, Any]] = {}
    for name, table in patterns.items():
        for layer, head, score in cells(table):
            found.setdefault((layer, head), {"layer": layer, "head": head})[name] = score
    return found
