from functools import partial
from pathlib import Path

from triptych.cli.messages import Parser
from triptych.cli.studies import factors, parse_study, run_and_print
from triptych.storage.config_files import find_config, named_configs
from triptych.studies.variants import combine, parse_variation, read_variants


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
    configs = named_configs([find_config(name) for name in options.config], options.trust_code)
    named = read_variants(options.variants) if options.variants else []
    variants = combine(named, list(map(parse_variation, options.vary)))

    from triptych.studies.plan import Design
    from triptych.studies.study import run_ablation
    from triptych.studies.tuning import factors_of

    chosen = {name: getattr(options, name) for name in ("seeds", "split", "metric", "match", "control")}
    place = {"run_dir": options.run_dir, "trust_code": options.trust_code}
    design = Design(tune=factors_of(options.tune), **chosen)
    run_and_print(
        options, partial(run_ablation, configs, variants, overrides, design=design, **place), lambda r: r.details
    )
