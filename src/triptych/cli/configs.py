"""The options that `train` and `data` share: --config, and an override for any setting."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych._support.terminal import quieten_libraries
from triptych.cli.messages import Parser
from triptych.registry import find_task
from triptych.runs.keys import check_keys_early, task_of
from triptych.storage.config_files import find_config, read_layer

if TYPE_CHECKING:
    from triptych.runs.config import Config


def config_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description, add_help=False)
    parser.epilog = "Any setting can be overridden, as in --data.path reviews.csv or --trainer.max_epochs 30."
    parser.add_argument("-h", "--help", action="store_true", help="show this; with --config, every setting too")
    parser.add_argument(
        "-c", "--config", action="append", default=[], metavar="YAML", help="a file or a preset; later ones override"
    )
    parser.add_argument("--print_config", action="store_true", help="print the complete config, and stop")
    parser.add_argument("--trust_code", action="store_true", help="allow importing the code that a stored run names")
    return parser


def read_layers(options: argparse.Namespace, stored: Path | None = None) -> list[dict[str, Any]]:
    """Reads `stored`, a run's config, and then each --config."""
    layers = [read_layer(stored, options.trust_code, is_stored=True)] if stored else []
    return layers + [read_layer(find_config(name), options.trust_code) for name in options.config]


def load_config(
    parser: Parser, options: argparse.Namespace, overrides: list[str], layers: list[dict[str, Any]]
) -> "Config":
    if options.help:
        parser.print_help()
        if not layers:
            sys.exit()
    else:
        check_keys_early(layers, overrides)

    from triptych.runs.config import parse_config
    from triptych.runs.parser import build_parser

    quieten_libraries()
    if options.help:
        build_parser(find_task(task_of(layers, overrides) or "")).print_help()
        sys.exit()
    config = parse_config(layers, overrides, trust_code=options.trust_code)
    if options.print_config:
        import yaml

        if config.size != 1 and config.trainer["max_epochs"] is None and config.trainer["max_steps"] == -1:
            # The data decides the length, and the printed settings must hold it, since they hold no size.
            config = config.with_trainer(max_epochs=config.default_epochs(config.build_data()))
        yaml.safe_dump(config.settings, sys.stdout, sort_keys=False, allow_unicode=True)
        sys.exit()
    return config
