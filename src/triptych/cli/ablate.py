from pathlib import Path

from triptych.api.studies import ABLATION_SEEDS, ablation_report
from triptych.cli.messages import Parser
from triptych.cli.studies import add_seeds, exiting_on_a_signal, factors, parse_study, print_report, true_or_false
from triptych.studies.variants import parse_variation


def _parser() -> Parser:
    parser = Parser("ablate", "Trains every config with every variant and seed, and says what is more than noise.")
    parser.add_argument("-c", "--config", action="append", required=True, metavar="YAML", help="one for each task")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="KEY=a,b,c", help="the first is the baseline; several combine"
    )
    parser.add_argument("--variants", type=Path, metavar="YAML", help="named settings; the first is the baseline")
    parser.add_argument("--baseline", metavar="NAME", help="the variant to compare with; default: the first")
    add_seeds(parser, *map(str, ABLATION_SEEDS))
    parser.add_argument("--margin", type=float, help="a smaller difference is equivalent; 0.01 is a point of accuracy")
    parser.add_argument(
        "--tune",
        type=factors,
        nargs="?",
        const=True,
        metavar="A,B,C",
        help="multiples of the learning rate, from which each search starts; default: 0.3,1,3; 1: no search",
    )
    parser.add_argument(
        "--match",
        type=true_or_false,
        nargs="?",
        const=True,
        metavar="false",
        help="give each variant as many parameters as the first; default: true",
    )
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
            baseline=options.baseline,
            seeds=options.seeds,
            max_seeds=options.max_seeds,
            margin=options.margin,
            tune=options.tune,
            match=options.match,
            control=options.control,
            sizes=options.sizes,
            split=options.split,
            metric=options.metric,
            jobs=options.jobs,
            executor=options.executor,
            slurm=options.slurm,
            trust_code=options.trust_code,
        )
    print_report(report, stem, [*report.details, *report.size_tables], as_json=options.json)
