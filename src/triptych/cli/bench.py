from functools import partial
from pathlib import Path

from triptych.cli.messages import Parser
from triptych.cli.studies import factors, parse_study, run_and_print


def _parser() -> Parser:
    parser = Parser("bench", "Checks each mechanism, and compares it with softmax on probes, real tasks and cost.")
    parser.add_argument(
        "mechanisms",
        nargs="+",
        metavar="MECHANISM",
        help="a built-in name, your own step or mixer as FILE.py:Class, or a YAML file of named settings",
    )
    parser.add_argument("--suite", default="quick", help="quick, full (public data, for a GPU) or a YAML file")
    parser.add_argument("--tasks", metavar="A,B", help="only these of the suite")
    parser.add_argument("--seeds", type=int, metavar="N", help="default: the suite's")
    parser.add_argument("--tune", type=factors, metavar="A,B,C", help="the multiples of each task's learning rate")
    parser.add_argument("--no_cost", action="store_true", help="do not measure costs")
    parser.add_argument("--run_dir", type=Path, help="default: runs/bench, where the baseline's runs serve again")
    return parser


def main(arguments: list[str]) -> None:
    options, overrides = parse_study(_parser(), arguments)

    from triptych.studies.bench import run_bench
    from triptych.studies.suite import Suite

    suite = Suite.read(options.suite)
    if options.tasks is not None:
        suite = suite.only([name.strip() for name in options.tasks.split(",")])
    chosen = {name: getattr(options, name) for name in ("seeds", "tune", "run_dir", "trust_code")}
    run = partial(run_bench, options.mechanisms, suite, overrides, cost=not options.no_cost, **chosen)
    run_and_print(options, run, lambda report: [*report.overviews, *report.cost_tables])
