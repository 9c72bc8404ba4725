from pathlib import Path

from triptych.api.studies import ablation_report
from triptych.cli.messages import Parser
from triptych.cli.studies import exiting_on_a_signal, factors, parse_study, print_report
from triptych.studies.variants import parse_variation


def _parser() -> Parser:
    parser = Parser("ablate", "Trains every config with every variant and seed, and says what is more than noise.")
    parser.add_argument("-c", "--config", action="append", required=True, metavar="YAML", help="one for each task")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="KEY=a,b,c", help="the first is the baseline; several combine"
    )
    parser.add_argument("--variants", type=Path, metavar="YAML", help="named settings; the first is the baseline")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--tune",
        type=factors,
        nargs="?",
        const=True,
        metavar="A,B,C",
        help="give each variant its best of these multiples of the learning rate; alone: 0.3,1,3",
    )
    parser.add_argument("--match", action="store_true", help="give each variant as many parameters as the baseline")
    parser.add_argument("--control", action="store_true", help="add the baseline without mixing between tokens")
    parser.add_argument("--run_dir", type=Path, help="the study's folder; default: under runs/, named after the keys")
    parser.add_argument("--split", choices=["validation", "test"], default="validation", help="what to compare on")
    parser.add_argument("--metric", help="default: the one that picks each run's best checkpoint")
    return parser


def main(arguments: list[str]) -> None:
    options, overrides = parse_study(_parser(), arguments)
    with exiting_on_a_signal():
        report, stem = ablation_report(
            options.config,
            options.variants or [],
            list(map(parse_variation, options.vary)),
            overrides,
            run_dir=options.run_dir,
            seeds=options.seeds,
            tune=options.tune,
            match=options.match,
            control=options.control,
            split=options.split,
            metric=options.metric,
            jobs=options.jobs,
            executor=options.executor,
            slurm=options.slurm,
            trust_code=options.trust_code,
        )
    print_report(report, stem, report.details, as_json=options.json)
