from pathlib import Path

from triptych.api.studies import bench_report
from triptych.cli.messages import Parser
from triptych.cli.studies import add_seeds, exiting_on_a_signal, factors, parse_study, print_report


def _parser() -> Parser:
    parser = Parser("bench", "Checks each mechanism, and compares it with softmax on probes, real tasks and cost.")
    parser.add_argument(
        "mechanisms",
        nargs="+",
        metavar="MECHANISM",
        help="a built-in name, your own step or mixer as FILE.py:Class, or a YAML file of named settings",
    )
    parser.add_argument("--suite", default="quick", help="quick, medium (real data), full (for a GPU) or a YAML file")
    parser.add_argument("--tasks", metavar="A,B", help="only these of the suite")
    parser.add_argument("--baseline", metavar="MECHANISM", help="the one to compare with; default: softmax")
    add_seeds(parser, "the suite's", "the suite's")
    parser.add_argument(
        "--tune",
        type=factors,
        default=True,
        metavar="A,B,C",
        help="multiples of each task's learning rate; 1: no search",
    )
    parser.add_argument("--no_cost", action="store_true", help="do not measure costs")
    parser.add_argument("--run_dir", type=Path, help="default: runs/bench, where the baseline's runs serve again")
    return parser


def main(arguments: list[str]) -> None:
    options, overrides = parse_study(_parser(), arguments)
    with exiting_on_a_signal():
        report, stem = bench_report(
            options.mechanisms,
            overrides,
            run_dir=options.run_dir,
            suite=options.suite,
            tasks=None if options.tasks is None else [name.strip() for name in options.tasks.split(",")],
            baseline=options.baseline,
            seeds=options.seeds,
            max_seeds=options.max_seeds,
            tune=options.tune,
            sizes=options.sizes,
            cost=not options.no_cost,
            jobs=options.jobs,
            executor=options.executor,
            slurm=options.slurm,
            trust_code=options.trust_code,
        )
    print_report(report, stem, report.summary_tables if report.judged else report.details, as_json=options.json)
