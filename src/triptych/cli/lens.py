import json

from triptych._support.terminal import print_table
from triptych.cli import single_inputs
from triptych.cli.messages import Parser

_LISTED = 10


def _parser() -> Parser:
    parser = Parser("lens", "Reads the answer from each layer, and gives each head's direct share in it.")
    target = "the answer is the token after this; default: the first"
    single_inputs.add_input_arguments(parser, target, input=single_inputs.INPUT_HELP)
    single_inputs.add_answer_arguments(parser, "the model's own", "the mean of all")
    return parser


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)

    import triptych
    from triptych.inspection.layer_tables import cells
    from triptych.views.interventions import PART_NAMES
    from triptych.views.view import FIGURE_SUFFIXES

    single_inputs.require_outputs(options.output, [options.input], *FIGURE_SUFFIXES)
    model = triptych.load(options.run, options.device, task=options.task, trust_code=options.trust_code)
    (item,) = single_inputs.read_inputs(model, [options.input], options.encoding)
    found = triptych.lens(model, item, **single_inputs.given_options(options, "answer", "against"))
    report, unit = found.report(), found.contrast.answers.unit
    if options.json:
        print(json.dumps(report, ensure_ascii=False))
    else:
        rows = []
        for layer in report["layers"]:
            leading = ", ".join(f"{each['answer']} ({each[unit]:.3f})" for each in layer["leading"])
            rows.append([layer["after"], f"{layer[unit]:.3f}", f"{layer['contrast']:+.3f}", layer["rank"], leading])
        header = ["after", unit, "contrast", "rank", "leading"][: 3 if found.logits.shape[1] == 1 else None]
        print_table(header, [row[: len(header)] for row in rows], f"Logit lens for {report['answer']}")
        heads = [
            (share, f"{PART_NAMES[name].removesuffix('s')} {layer}.{head}")
            for name, table in found.shares.items()
            if table.ndim == 2
            for layer, head, share in cells(table)
        ]
        sums = [(float(own.sum()), f"{PART_NAMES[name]}, all") for name, own in found.shares.items() if own.ndim == 1]
        parts = sorted(heads, key=lambda head: -abs(head[0]))[:_LISTED]
        parts += [*sums, (found.embedding, "Embedding"), (found.rest, "The rest")]
        title = f"Direct shares in {found.contrast}, which is {found.total:.4g}"
        print_table(["part", "adds"], [[name, f"{share:+z.3f}"] for share, name in parts], title)
    single_inputs.save_figures(found, options.output)
