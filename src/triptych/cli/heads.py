import json
import logging
from dataclasses import asdict
from functools import partial

from triptych.cli.diagnostics import diagnostics_parser, open_diagnostics, save_picture, source_of
from triptych.terminal import print_table

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = diagnostics_parser("heads", "Gives each head's entropy and distance, and the metric lost without it.")
    options, data = open_diagnostics(parser, arguments)

    from triptych.inference.scoring import format_score
    from triptych.training.evaluation import sample_examples, survey
    from triptych.views.trust import heads_figure

    examples = sample_examples(data, options.examples)
    scorer = data.predictor.spec.scorer_for(data.predictor.description)(data.predictor, quick=True)
    heads, metrics = survey(scorer, examples)
    facts, main_metric = data.facts | {"examples": len(examples)}, next(iter(metrics))
    if options.json:
        print(json.dumps({"metrics": metrics, "heads": list(map(asdict, heads)), "data": facts}, ensure_ascii=False))
    else:
        rows, show = [], partial(format_score, scorer.headline)
        for head in heads:
            distance = "" if head.distance is None else f"{head.distance:.1f}"
            changes = ["+" * (change > 0) + show(name, change) for name, change in head.change.items()]
            rows.append([head.kind, head.layer, head.head, f"{head.entropy:.2f}", distance, *changes])
        scores = ", ".join(f"{name} {show(name, value)}" for name, value in metrics.items())
        header = ["kind", "layer", "head", "entropy", "distance", *(f"{name} without it" for name in metrics)]
        print_table(header, rows, f"{len(examples):,} examples of {source_of(facts)}: {scores}")
    figure = heads_figure(heads, main_metric, lower_is_better=not scorer.headline[0].higher_is_better)
    logger.info(f"Heatmaps: {save_picture(figure, options)}")
