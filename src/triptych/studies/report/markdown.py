"""Sets a report as Markdown, in which a user's text stays text."""

import re
from collections.abc import Iterable

from triptych.studies.report.advice import Advice
from triptych.studies.report.content import Report
from triptych.studies.report.tables import Table


def markdown(report: Report, stem: str) -> str:
    parts = [f"# {escaped(report.headline)}", escaped(report.scope)]
    parts.append(
        "\n".join(f"- {escaped(tally)}\n{_bullets(lines, '  ')}".strip() for tally, lines in report.conclusion.items())
    )
    for table in [*report.overviews, *report.size_tables, *report.step_tables]:
        parts += _section(table)
    if report.notes or report.cautions:
        parts += ["## Notes", "\n".join(map(_advice, [*report.cautions, *map(Advice, report.notes)]))]
    if report.failures:
        parts += ["## Failed runs", _bullets(f"{name}: {why}" for name, why in report.failures.items())]
    for table in [*report.cost_tables, report.settings]:
        parts += _section(table)
    parts += ["## What was run", _code(str(report.command)) if report.command else "", report.method]
    parts.append(_bullets(f"{name}: {fact}" for name, fact in report.facts.items()))
    parts.append("## Figures")
    for name, (caption, _) in report.figures.items():
        parts += [f"![{escaped(caption.partition('. ')[0])}]({stem}{name}.png)", escaped(caption)]
    for table in report.details:
        parts += _section(table)
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown_table(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in [table.header, *table.rows])
    return "\n".join([header, "|" + " --- |" * len(table.header), *rows])


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _section(table: Table) -> list[str]:
    return [f"## {escaped(table.title)}", markdown_table(table), *map(escaped, table.notes)] if table.rows else []


def _advice(advice: Advice) -> str:
    if not advice.command:
        return f"- {escaped(advice.text)}"
    return f"- {escaped(advice.text)} {advice.purpose}:\n{_code(str(advice.command), '  ')}"


def _code(text: str, indent: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join(indent + line for line in [f"{fence}sh", *text.splitlines(), fence])


def _bullets(lines: Iterable[str], indent: str = "") -> str:
    return "\n".join(f"{indent}- {escaped(line)}" for line in lines)
