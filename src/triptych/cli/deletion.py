import json
import logging

from triptych._support.terminal import output, print_table
from triptych.cli.diagnostics import diagnostics_parser, open_examples, open_model, save_picture, source_of
from triptych.errors import listing

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = diagnostics_parser("deletion", "Tests whether removing what attention points at hurts more than chance.")
    options, overrides = parser.parse_with_data_options(arguments)
    data, examples = open_examples(options, open_model(options, "deletion"), overrides)

    from triptych.evaluation.scorer import NO_WIDTH, has_width, interval_text
    from triptych.inspection.attention import METHODS
    from triptych.inspection.deletion import SHARES, deletion_test
    from triptych.views.trust import deletion_figure

    predictor = data.predictor
    report = deletion_test(predictor, (example.input for example in examples)).report()
    if flat := [order for order in METHODS if not has_width(report[order]["interval"])]:
        logger.warning(f"No interval is given for {listing(flat)}: {NO_WIDTH}.")
    for order in flat:
        del report[order]["interval"]
    facts, unit = data.facts | {"examples": len(examples)}, "patches" if predictor.tokenizer is None else "tokens"
    if options.json:
        print(json.dumps({"shares": [0, *SHARES], "orders": report, "data": facts}, ensure_ascii=False))
    else:
        rows = []
        for order, row in report.items():
            gain = f"{row['beyond_random']:+.3f}" if order in METHODS else ""
            gain += f" ({interval_text(row['interval'], '{:+.3f}'.format)})" if "interval" in row else ""
            rows.append([METHODS.get(order, "Random"), f"{row['fall']:.3f}", gain, row.get("verdict")])
        title = f"{len(examples):,} examples of {source_of(facts)}"
        print_table(["removed first by", "fall", "beyond random (95%)", "verdict"], rows, title)
        output.print(f"\nFall: in the predicted class's probability, as a mean over 10% to 50% of the {unit} removed.")
    logger.info(f"Curves: {save_picture(deletion_figure(report, unit), options)}")
