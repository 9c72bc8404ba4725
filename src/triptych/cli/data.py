"""`triptych data` shows what training would read."""

import json

from triptych.cli.configs import config_parser, load_config, read_layers


def main(arguments: list[str]) -> None:
    parser = config_parser("data", "Shows what training would read, without training.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, overrides = parser.parse_known_args(arguments)
    config = load_config(parser, options, overrides, read_layers(options))

    from triptych.data.summary import print_full_summary, warn_about
    from triptych.runs.unused import check_used

    data = config.build_data()
    check_used(config, data)
    if options.json:
        print(json.dumps(data.summary, ensure_ascii=False))
    else:
        print_full_summary(data.summary)
    warn_about(data.summary)
