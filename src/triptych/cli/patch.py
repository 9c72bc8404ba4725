import json

from triptych._support.terminal import output, print_table, printable
from triptych.cli import single_inputs
from triptych.cli.messages import Parser

_LISTED = 5


def _parser() -> Parser:
    parser = Parser("patch", "Shows how much of the clean input's answer each activation restores in the changed one.")
    target = "the answer is the token after this; default: the first in which the two translations differ"
    inputs = {"clean": single_inputs.INPUT_HELP, "changed": "the same with a change, and as many tokens"}
    single_inputs.add_input_arguments(parser, target, **inputs)
    single_inputs.add_answer_arguments(parser, "the clean input's", "the changed input's")
    parser.add_argument("--parts", metavar="A,B", help="of residual, attention, feedforward and heads; default: all")
    parser.add_argument("--span", type=int, metavar="N", help="patch so many tokens, or N × N patches, together")
    return parser


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)

    import triptych
    from triptych.inspection.layer_tables import cells
    from triptych.views.view import FIGURE_SUFFIXES

    inputs = [options.clean, options.changed]
    single_inputs.require_outputs(options.output, inputs, *FIGURE_SUFFIXES)
    model = triptych.load(options.run, options.device, task=options.task, trust_code=options.trust_code)
    clean, changed = single_inputs.read_inputs(model, inputs, options.encoding)
    chosen = single_inputs.given_options(options, "answer", "against", "parts", "span")
    found = triptych.patch(model, clean, changed, **chosen)
    if options.json:
        print(json.dumps(found.report(), ensure_ascii=False))
    else:
        output.print(
            printable(f"Following {found.contrast}: {found.clean:.4g} clean, and {found.changed:.4g} changed.")
        )
        for name, table in found.restored.items():
            largest = sorted(cells(table.shares), key=lambda cell: -abs(cell[2]))
            rows = [
                [layer, f"{table.positions[n][0]}: {table.columns[n]}" if table.positions else n, f"{share:+z.1%}"]
                for layer, n, share in largest[:_LISTED]
            ]
            print_table(["layer", "position" if table.positions else "head", "restored"], rows, found.title(name))
    single_inputs.save_figures(found, options.output)
