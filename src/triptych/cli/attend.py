import inspect
import logging
import re
from pathlib import Path
from typing import Any

from triptych.cli.messages import Parser
from triptych.cli.single_inputs import INPUT_HELP, add_input_arguments, given_options, read_inputs, require_outputs
from triptych.errors import InputError, require

logger = logging.getLogger(__name__)

_MOST_LAYERS = 1000


def _parser() -> Parser:
    parser = Parser("attend", "Shows where a model's attention goes on one input, as a page or a picture.")
    add_input_arguments(parser, "follow this one in place of the model's own", input=INPUT_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, action="append", required=True, help="a .html, .png or .svg file; can be repeated"
    )
    parser.add_argument("--layers", metavar="0,3-5", help="keep only these, counted from 0")
    parser.add_argument("--words", action="store_true", help="merge each word's pieces")
    parser.add_argument("--beside", type=Path, metavar="RUN", help="a second model, for the same page")
    picture = parser.add_argument_group("for a .png or .svg")
    picture.add_argument(
        "--figure",
        choices=["attributions", "heatmap", "grid"],
        help="default: attributions for a classifier, and otherwise heatmap",
    )
    picture.add_argument("--kind", choices=["encoder", "decoder", "cross"], help="of a translator; default: cross")
    picture.add_argument("--head", type=int, help="of a heatmap; default: the mean of all")
    return parser


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)

    import triptych
    from triptych.views.view import FIGURE_SUFFIXES, save_figure

    pictures = [path for path in options.output if path.suffix.lower() in FIGURE_SUFFIXES]
    require_outputs(options.output, [options.input], ".html", *FIGURE_SUFFIXES)
    require(not (options.beside and pictures), "--beside is for the page: give a .html as the --output.")
    for name in ("figure", "kind", "head"):
        require(pictures or getattr(options, name) is None, f"--{name} is for a picture: the page lets you choose.")
    require(options.head is None or options.figure in (None, "heatmap"), "--head is for --figure heatmap.")
    if options.kind and options.figure == "attributions":
        logger.warning("--kind has no effect: it is for --figure heatmap or grid.")
    layers = None if options.layers is None else _layer_numbers(options.layers)
    model, *others = (
        triptych.load(run, options.device, task=options.task, trust_code=options.trust_code)
        for run in filter(None, [options.run, options.beside])
    )
    takes_text = model.reader_type.takes_text
    (item,) = read_inputs(model, [options.input], options.encoding)
    if options.words and not takes_text:
        logger.warning("--words has no effect: an image has no words.")
    chosen, views = given_options(options), []
    taken = [inspect.signature(own.subject).parameters.keys() for own in (model, *others)]
    for own, names in zip((model, *others), taken, strict=True):
        require(own.reader_type.takes_text == takes_text, "One of these models reads text, and the other images.")
        # With --beside, an option that only one of the two models takes goes to that model alone.
        for_other = set().union(*taken) - names
        try:
            views.append(triptych.attend(own, item, layers=layers, **{k: chosen[k] for k in chosen.keys() - for_other}))
        except InputError as error:
            raise InputError(f"{own.name}: " * bool(others) + str(error)) from error
    view = views[0].beside(views[1]) if others else views[0]
    view = view.by_word() if options.words else view
    for path in options.output:
        if path in pictures:
            save_figure(_figure(view, options), path)
        else:
            view.save(path)
        print(path)


def _figure(view: Any, options: Any) -> Any:
    view.attention.map(options.kind)  # Refuses a kind that the model lacks, whatever the figure.
    if options.figure == "attributions":
        return view.attributions()
    if options.figure == "grid":
        return view.grid(options.kind)
    is_heatmap = options.figure or options.kind or options.head is not None
    return view.heatmap(options.kind, head=options.head) if is_heatmap else view.figure()


def _layer_numbers(text: str) -> list[int]:
    ranges = [re.fullmatch(r"\s*(\d+)(?:\s*-\s*(\d+))?\s*", part) for part in text.split(",")]
    ends = [(int(match[1]), int(match[2] or match[1])) for match in ranges if match]
    is_valid = len(ends) == len(ranges) and all(first <= last < _MOST_LAYERS for first, last in ends)
    require(is_valid, f"--layers takes numbers from 0, as in 0,3-5, and not {text!r}.")
    return [layer for first, last in ends for layer in range(first, last + 1)]
