import json
import logging
import sys
from pathlib import Path
from typing import Any

from triptych._support.terminal import output, print_table, printable
from triptych.api.conversion import LAYER_LR, LAYER_STEPS, conversion_report
from triptych.cli.messages import Parser, command_line
from triptych.cli.studies import split_overrides
from triptych.errors import Interrupted

logger = logging.getLogger(__name__)


def _parser() -> Parser:
    parser = Parser("convert", "Gives a trained model other mixers, and teaches it to answer as before.")
    parser.epilog = (
        "Give --model.core.mixer and --data.path. Any other setting is taken too, and --trainer.max_steps is the "
        "length of the second stage. Repeat the command to continue."
    )
    parser.add_argument("model", metavar="MODEL", help="a run, an exported model or a Hugging Face id")
    parser.add_argument("--keep", type=int, metavar="N", help="keep the N layers whose loss does most damage")
    parser.add_argument(
        "--layer_steps", type=int, default=LAYER_STEPS, metavar="N", help=f"of the first stage; default: {LAYER_STEPS}"
    )
    parser.add_argument("--layer_lr", type=float, default=LAYER_LR, help=f"of the first stage; default: {LAYER_LR:g}")
    parser.add_argument("--run_dir", type=Path, help="default: runs/convert-MODEL")
    parser.add_argument("--json", action="store_true", help="print conversion.json in place of the tables")
    parser.add_argument("--trust_code", action="store_true", help="allow importing the code that a stored run names")
    return parser


def main(arguments: list[str]) -> None:
    options, flags = split_overrides(_parser(), arguments)
    names = "run_dir", "keep", "layer_steps", "layer_lr", "trust_code"
    try:
        report, folder = conversion_report(options.model, flags, **{name: getattr(options, name) for name in names})
    except Interrupted as stop:
        logger.info("Stopped. Repeat the command to continue the conversion.")
        sys.exit(128 + stop.signal_number)
    if options.json:
        print(json.dumps(report))
        return
    _print(report)
    output.print(f"\nRun folder: {printable(folder)}\nNext: {command_line('evaluate', folder)}")


def _print(report: dict[str, Any]) -> None:
    rows = [
        [str(own["layer"]), own["mixer"], "" if own["damage"] is None else f"{own['damage']:+.4f}"]
        for own in report["layers"]
    ]
    title = (
        f"Damage: the rise in loss with one fitted layer alone, on {report['damage_examples']:,} validation examples"
    )
    print_table(["layer", "mixer", "damage"], rows, title)
    sides, rows = [report["models"][side] for side in ("original", "converted")], []
    for name, found in report["differences"].items():
        interval = " ({:+.4f} to {:+.4f})".format(*found["interval"]) if found["interval"] else ""
        rows.append([name, *(f"{own['metrics'][name]:.4f}" for own in sides), f"{found['difference']:+.4f}{interval}"])
    state = f"decoding state at {report.get('max_length')} tokens, bytes"
    facts = {"parameters": "parameters", "state_bytes": state, "seconds": "seconds to score"}
    rows += [
        [title, *(f"{own[key]:,}" for own in sides), ""]
        for key, title in facts.items()
        if all(own.get(key) for own in sides)
    ]
    header = ["", "original", "converted", "paired difference (95%)"]
    against = f", against the answers of {name}" if (name := report.get("labelled_by")) else ""
    print_table(header, rows, f"On {report['examples']:,} test examples{against}")
