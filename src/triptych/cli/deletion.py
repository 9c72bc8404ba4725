import json
import logging

from triptych.cli.examination import examination_parser, open_examination
from triptych.terminal import output, print_table

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = examination_parser("deletion", "Tests whether removing what attention points at hurts more than chance.")
    options, predictor, data = open_examination(parser, arguments)

    from triptych.experiment.examination import sample_examples, usable_input
    from triptych.inspection.attribution import METHODS
    from triptych.inspection.deletion import SHARES, deletion_test
    from triptych.views.trust import deletion_figure
    from triptych.views.view import save_figure

    examples = sample_examples(data, options.examples)
    report = deletion_test(predictor, map(usable_input, examples)).report()
    facts, unit = data.facts | {"examples": len(examples)}, "patches" if predictor.tokenizer is None else "tokens"
    if options.json:
        print(json.dumps({"shares": [0, *SHARES], "orders": report, "data": facts}, ensure_ascii=False))
    else:
        rows = [
            [
                METHODS.get(order, "Random"),
                f"{row['fall']:.3f}",
                "{:+.3f} ({:+.3f} to {:+.3f})".format(row["beyond_random"], *row["interval"])
                if order in METHODS
                else "",
                row.get("verdict"),
            ]
            for order, row in report.items()
        ]
        title = f"{len(examples):,} examples of {facts['path']} ({facts['split']})"
        print_table(["removed first by", "fall", "beyond random (95%)", "verdict"], rows, title)
        output.print(f"\nFall: in the predicted class's probability, as a mean over 10% to 50% of the {unit} removed.")
    save_figure(deletion_figure(report, unit), options.picture)
    logger.info(f"Curves: {options.picture}")
