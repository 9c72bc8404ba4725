"""One report from the latest record of each part, so that the parts can be run by separate commands."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import PARTS

PASSED, FAILED, SKIPPED, UNFINISHED, NOT_RUN = "passed", "FAILED", "skipped", "unfinished", "not run"

Record = dict[str, Any]


def record_path(work: Path, part: str) -> Path:
    return work / "parts" / f"{part.replace('/', '.')}.json"


def read_records(work: Path) -> dict[str, Record]:
    records = {}
    for part in PARTS:
        with suppress(OSError, ValueError):  # The report names it as not run.
            records[part] = json.loads(record_path(work, part).read_bytes())
    return records


def has_passed(record: Record) -> bool:
    return all(check["status"] in (PASSED, SKIPPED) for check in record["checks"].values())


def report(records: dict[str, Record]) -> str:
    counts = Counter(check["status"] for record in records.values() for check in record["checks"].values())
    lines = ["# GPU check", "", f"Checks: {', '.join(f'{count} {status}' for status, count in counts.items())}."]
    if failed := [part for part, record in records.items() if not has_passed(record)]:
        lines += ["", f"**Parts that did not pass:** {', '.join(failed)}. Their logs are in `parts/`."]
    if missing := [part for part in PARTS if part not in records]:
        lines += ["", f"**Parts not run:** {', '.join(missing)}."]
    for machine in dict.fromkeys(record["machine"] for record in records.values()):
        lines += ["", machine, "", "| part | check | result | measured |", "| --- | --- | --- | --- |"]
        for part, record in records.items():
            for number, (name, check) in enumerate(record["checks"].items() if record["machine"] == machine else ()):
                title = "" if number else f"`{part}`, {record['seconds']} s"
                detail = " ".join(check["detail"].split()).replace("|", r"\|")
                lines.append(f"| {title} | {name} | {check['status']} | {detail} |")
    return "\n".join(lines) + "\n"
