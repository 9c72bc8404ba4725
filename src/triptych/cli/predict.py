import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

from triptych.cli.messages import Parser, add_run_arguments
from triptych.errors import require

_SEARCH = ("n_best", "beam_size", "length_penalty", "no_repeat_ngram", "max_length", "prefix", "whole_lines")
_SAMPLING = ("max_new_tokens", "max_context", "temperature", "top_p", "seed")
_MODEL_OPTIONS = ("top_k", "long_documents", "skip_bad", "average_flips", *_SEARCH, *_SAMPLING)


def add_model_options(parser: Parser) -> None:
    """Adds the options that `predict` and `evaluate` share."""
    add_run_arguments(parser)
    parser.add_argument("--batch_size", type=int, help="changes speed and memory; default: 64, or 128 to translate")
    parser.add_argument(
        "--long_documents", choices=["truncate", "ends", "windows"], help="documents: read the start, both ends, or all"
    )
    parser.add_switch("--average_flips", "images: take the mean of the logits of each one and of its mirror image")
    search = parser.add_argument_group("search, for a translator (defaults are the run's)")
    search.add_argument("--beam_size", type=int, help="1 is greedy search")
    search.add_argument("--length_penalty", type=float, help="higher favours longer translations")
    search.add_argument("--no_repeat_ngram", type=int, metavar="N", help="never repeat a run of N tokens")
    search.add_argument("--max_length", type=int, help="most tokens in a translation")
    search.add_argument("--prefix", help="put before every source, as in 'translate English to French:' for T5")


def chosen_options(options: argparse.Namespace, *more: str) -> dict[str, Any]:
    """Returns the options for the model that the user has set. `more` names further ones."""
    return {name: value for name in (*_MODEL_OPTIONS, *more) if (value := getattr(options, name, None)) is not None}


def build_parser() -> Parser:
    parser = Parser("predict", "Gives one result for each input, in order.")
    add_model_options(parser)
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="tables, text files, images or folders; default: standard input"
    )
    parser.add_argument("-o", "--output", type=Path, help="a .csv, .tsv, .xlsx, .parquet, .jsonl or .txt file")
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    parser.add_argument(
        "--top_k",
        type=int,
        metavar="K",
        help="classifiers: also the K likeliest classes; language model: draw among K tokens",
    )
    parser.add_argument("--n_best", type=int, metavar="N", help="translation: also the N best, with their scores")
    parser.add_switch("--whole_lines", "translation: do not split a line into sentences")
    parser.add_argument(
        "--column", help="a table's input column, by name or number, or several to join; default: as in training"
    )
    parser.add_argument("--pair_column", help="documents: the column of each pair's second text")
    parser.add_argument("--header", "--data.header", choices=["true", "false"], help="whether a table has one")
    parser.add_argument(
        "--quoting", "--data.quoting", choices=["true", "false"], help="false keeps quotation marks as text"
    )
    parser.add_switch("--per_file", "a text file is one document or prompt, not one a line")
    parser.add_switch("--skip_bad", "images: an unreadable one gets a blank result")
    parser.add_argument("--encoding", "--data.encoding", help="of text files; default: UTF-8, UTF-16 or Windows-1252")
    parser.add_argument("--sheet", "--data.sheet", help="of a workbook")
    sampling = parser.add_argument_group(
        "sampling, for a language model (greedy, unless one of the last three or --top_k is given)"
    )
    sampling.add_argument("--max_new_tokens", type=int, metavar="N", help="default: 50")
    sampling.add_argument(
        "--max_context", type=int, metavar="N", help="most tokens that it reads; default: all that its positions suit"
    )
    sampling.add_argument("--temperature", type=float, help="higher is more random, and 0 is greedy")
    sampling.add_argument("--top_p", type=float, metavar="P", help="draw among the likeliest tokens that add up to P")
    sampling.add_argument("--seed", type=int, help="makes the draws repeatable")
    return parser


def main(arguments: list[str]) -> None:
    options = build_parser().parse_intermixed_args(arguments)

    import triptych
    from triptych.cli.outputs import input_guard, output_format, result_writer

    predictor = triptych.load(options.run, options.device, task=options.task, trust_code=options.trust_code)
    guard, names = input_guard(options.output, options.run), options.inputs or ["-"]
    reading = {name: getattr(options, name) for name in ("column", "encoding", "sheet", "pair_column")}
    reading |= {name: (own := getattr(options, name)) and own == "true" for name in ("header", "quoting")}
    reading["per_file"] = bool(options.per_file)
    inputs = predictor.reader_type(predictor.description, guard, **reading).open(names)
    suffix = output_format(options.output, options.json, inputs, predictor.reader_type.allows_any_suffix)
    for name in (chosen := chosen_options(options)):
        require(name in predictor.options, f"--{name} does not apply to a model of the {predictor.task} task.")
    predictor.check_options(chosen, shows_scores=suffix != ".txt")
    # Someone typing wants each answer at once.
    is_typed = options.batch_size is None and "-" in names and sys.stdin.isatty()
    ahead, behind = itertools.tee(inputs.items)
    results = predictor.stream(
        (item.value for item in ahead), batch_size=1 if is_typed else options.batch_size, **chosen
    )
    with result_writer(options.output, suffix, inputs, predictor, chosen) as write:
        for result, item in zip(results, behind, strict=True):
            write(item, result)
