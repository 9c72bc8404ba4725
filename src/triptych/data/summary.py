"""Prints a data set's summary."""

import logging
from pathlib import Path
from typing import Any

from triptych._support.terminal import output, print_table, printable
from triptych.errors import listing

logger = logging.getLogger(__name__)

_MOST_CLASSES_SHOWN = 100
_VOCABULARIES = {"subwords": "subwords", "characters": "tokens, one a character", "bytes": "tokens, one a byte"}


def log_short_summary(summary: dict[str, Any]) -> None:
    for task, part in _by_task(summary).items():
        logger.info(f"Data{task and f' for {task}'}: {'; '.join(_facts(part))}.")
    warn_about(summary)


def warn_about(summary: dict[str, Any]) -> None:
    for task, part in _by_task(summary).items():
        for warning in part["warnings"]:
            logger.warning(f"{task}: {warning}" if task else warning)


def agreement_warning(labeller: str) -> str:
    return f"The labels are the answers of {labeller}, so scores measure agreement with it."


def print_full_summary(summary: dict[str, Any]) -> None:
    for part in _by_task(summary).values():
        _print_one(part)


def _by_task(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return summary.get("tasks", {"": summary})


def _print_one(summary: dict[str, Any]) -> None:
    output.print(printable(summary["path"]), style="bold")
    facts = [*_facts(summary), f"{summary['test_in_train']:,} test examples also occur in train"]
    if "truncated" in summary:
        facts.append(f"{summary['truncated']['examples']:,} examples are over {summary['max_length']:,} tokens")
    for fact in facts:
        output.print(f"  {printable(fact)}")
    if summary["labels"]:
        rows = list(zip(summary["labels"], *summary["label_counts"].values(), strict=True))
        print_table(["class", *summary["label_counts"]], rows[:_MOST_CLASSES_SHOWN])
        if len(rows) > _MOST_CLASSES_SHOWN:
            output.print(f"and {len(rows) - _MOST_CLASSES_SHOWN:,} more classes, which --json lists")
    if "lengths" in summary:
        lengths = [(side, *percentiles.values()) for side, percentiles in summary["lengths"].items()]
        print_table(["tokens in", "5%", "median", "95%", "99%", "longest"], lengths)


def _facts(summary: dict[str, Any]) -> list[str]:
    splits = (
        f"{count:,} {name}{' (carved)' if name in summary['carved'] else ''}"
        for name, count in summary["splits"].items()
    )
    facts = [", ".join(splits)]
    if "tokens" in summary:
        facts = [f"{facts[0]} passages", f"{summary['tokens']['train']:,} training tokens"]
    if summary["labels"]:
        several = ", several an example" if summary["multilabel"] else ""
        facts.append(f"{len(summary['labels']):,} classes{several}")
    if target := summary.get("target"):
        facts.append("a number to predict, from {lowest:g} to {highest:g} with a mean of {mean:g}".format(**target))
    if summary.get("source_lang"):
        facts.append(f"{summary['source_lang']} to {summary['target_lang']}")
    if summary.get("prefix"):
        facts.append(f"each source after {summary['prefix']!r}")
    if "image_size" in summary:
        facts.append(
            f"{summary['image_size']}×{summary['image_size']} {'grey' if summary['channels'] == 1 else 'colour'}"
        )
    if summary.get("center_crop"):
        facts.append(f"cut from the central {100 * summary['center_crop']:g}% of the shorter side")
    if summary.get("value_range"):
        facts.append("values from {:g} (black) to {:g} (white)".format(*summary["value_range"]))
    if "vocabulary_size" in summary:
        facts.append(f"{summary['vocabulary_size']:,} {_VOCABULARIES[summary.get('token_kind', 'subwords')]}")
    if summary.get("layout"):
        facts.append(f"layout: {', '.join(summary['layout'])}")
    if summary["columns"]:
        facts.append(", ".join(f"{role} from {listing(names)}" for role, names in summary["columns"].items()))
    if summary["grouped_by"] and summary["carved"]:
        facts.append(
            f"examples with the same {listing(summary['grouped_by'])} stay in one split, unless "
            "--data.group_column is false"
        )
    if count := summary["seen_by_ancestors"]:
        facts.append(f"{count:,} examples that model.pretrained was trained on are kept out of validation and test")
    if summary["ignored_columns"]:
        facts.append(f"{listing(summary['ignored_columns'])} ignored")
    if summary["skipped"]:
        facts.append(f"{summary['skipped']:,} bad examples skipped")
    if count := summary["passed_over"]:
        names = [Path(file).name for file in summary["passed_over_files"][:3]]
        facts.append(
            f"{count:,} file{'s' * (count > 1)} passed over{', such as' if count > 3 else ':'} {listing(names)}"
        )
    return facts
