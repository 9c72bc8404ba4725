"""The part of `triptych evaluate` that runs lm-evaluation-harness."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triptych._support.terminal import print_table
from triptych.api.language import harness
from triptych.cli.messages import Parser
from triptych.errors import require

OPTIONS = ("include_path", "limit", "num_fewshot")


def add_harness_options(parser: Parser) -> None:
    group = parser.add_argument_group("lm-evaluation-harness, for a language model")
    group.add_argument("--harness", metavar="TASKS", help="such as lambada_openai,piqa, in place of a test split")
    group.add_argument("--include_path", type=Path, metavar="FOLDER", help="holds the YAML files of further tasks")
    group.add_argument("--limit", type=float, metavar="N", help="the first N examples of each task; below 1, a share")
    group.add_argument("--num_fewshot", type=int, metavar="N", help="examples in each prompt; default: the task's")


def run(options: argparse.Namespace, overrides: list[str], others: list[str]) -> None:
    """`others` names the options of `evaluate` that were given, and that are for a test split."""
    parser = Parser("evaluate", "")
    parser.add_argument("--data.max_length", dest="max_length", type=int)
    length, rest = parser.parse_known_args(overrides)
    unused = [*(f"--{name}" for name in others), *rest]
    require(not unused, f"{''.join(unused[:1]).partition('=')[0]} does not apply with --harness.")
    chosen = {name: getattr(options, name) for name in (*OPTIONS, "device", "batch_size", "trust_code")}
    report = harness(options.run, options.harness, max_length=length.max_length, **chosen)
    if options.json:
        print(json.dumps(report, ensure_ascii=False))
    else:
        title = f"lm-evaluation-harness {report['harness']}, with up to {report['max_length']:,} tokens of context"
        print_table(["task", "examples", "shots", "metric", "model", "standard error"], list(_rows(report)), title)


def _rows(report: dict[str, Any]) -> Iterator[list[str]]:
    def shown(value: object) -> str:
        return f"{value:.4f}" if isinstance(value, float | int) else ""

    for task, scores in report["results"].items():
        counts = report["n-samples"].get(task, {}).get("effective", ""), report["n-shot"].get(task, "")
        for key, value in scores.items():
            metric, comma, answers = key.partition(",")  # The second part names how answers were filtered.
            if comma and not metric.endswith("_stderr"):
                name = metric if answers == "none" else f"{metric} ({answers})"
                yield [task, *map(str, counts), name, shown(value), shown(scores.get(f"{metric}_stderr,{answers}"))]
