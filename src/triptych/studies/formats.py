"""Writes a report as an offline page, Markdown, CSV, JSON, LaTeX and figures. A user's text is escaped in each."""

import base64
import html
import json
import logging
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from triptych._support import atomic
from triptych._support.places import provenance
from triptych.data.files.writers import open_writer
from triptych.storage.run_folder import FORMAT
from triptych.studies.report import EDGE_MARK, FAULT_MARK, MARKS, Report, Table
from triptych.views.canvas import as_bytes

logger = logging.getLogger(__name__)

SUFFIXES = ("html", "md", "csv", "json", "tex")

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 78rem; margin: 2rem auto;
  padding: 0 1rem }
p, li, figcaption { max-width: 52rem; overflow-wrap: anywhere }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: left }
td { white-space: nowrap }
thead th { border-bottom: 2px solid #888; vertical-align: bottom }
tbody th { font-weight: 500; min-width: 9rem }
.better { background: #dff3ea } .worse { background: #fbe7dc }
.notes, figcaption { color: #555; font-size: 14px }
.notes { list-style: none; padding: 0 }
figure { margin: 2rem 0; break-inside: avoid } img { max-width: 100% }
summary { cursor: pointer; padding: .2rem 0 }
* { print-color-adjust: exact }
"""
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{MARKS["better"]: r"$\blacktriangle$", MARKS["worse"]: r"$\blacktriangledown$", EDGE_MARK: r"$\dagger$"},
    **{FAULT_MARK: r"$\ddagger$", "±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$", "λ": r"$\lambda$"},
    **{"Λ": r"$\Lambda$", "∞": r"$\infty$", "≈": r"$\approx$", "≠": r"$\ne$", "\u2212": "$-$", "√": r"$\surd$"},
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
}
_BEYOND_PDFLATEX = "[^\x00-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026←→]"


def write_report(report: Report, stem: Path) -> None:
    drawn = {}
    for name, (caption, figure) in report.figures.items():
        for kind in ("png", "pdf", "svg"):
            with atomic.replacing(stem.with_name(f"{stem.name}{name}.{kind}")) as file:
                file.write(content := as_bytes(figure, kind, trim=False))
            figure.set_layout_engine("none")  # Laying it out takes longer than drawing it.
        drawn[caption] = content
    for name in {"-learning", "-lengths", "-cost"} - report.figures.keys():  # An earlier report left these.
        for kind in ("png", "pdf", "svg"):
            stem.with_name(f"{stem.name}{name}.{kind}").unlink(missing_ok=True)
    atomic.write_text(stem.with_suffix(".html"), page(report, drawn))
    atomic.write_text(stem.with_suffix(".md"), markdown(report, stem.name))
    atomic.write_text(stem.with_suffix(".tex"), latex([*report.overviews, *report.cost_tables]))
    atomic.write_text(stem.with_suffix(".json"), json.dumps(as_json(report), indent=1, ensure_ascii=False) + "\n")
    rows = report.rows
    with (
        atomic.replacing(stem.with_suffix(".csv")) as file,
        open_writer(file, ".csv", list(rows[0]), ",", for_excel=False) as write,
    ):
        for row in rows:
            write(list(row.values()))


def as_json(report: Report) -> dict[str, Any]:
    content = {
        "format": FORMAT,
        "comparisons": report.rows,
        "costs": {label: asdict(cost) for label, cost in report.costs.items()},
        "records": list(map(asdict, report.records)),
        "notes": report.notes,
        "failures": report.failures,
        **provenance(),
    }
    return json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no NaN.


def _failures(report: Report) -> list[str]:
    return [f"{name}: {why}" for name, why in report.failures.items()]


# Markdown.


def markdown(report: Report, stem: str) -> str:
    parts = [f"# {report.title}", report.method, _bullets([*report.notes, *report.warnings])]
    for table in [*report.overviews, *report.cost_tables, report.settings, *report.details]:
        parts += [f"## {escaped(table.title)}", markdown_table(table), _bullets(table.notes)]
    if report.failures:
        parts += ["## Failed runs", _bullets(_failures(report))]
    parts += [f"![{caption}]({stem}{name}.png)" for name, (caption, _) in report.figures.items()]
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown_table(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in [table.header, *table.rows])
    return "\n".join([header, "|" + " --- |" * len(table.header), *rows])


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)


# HTML.


def page(report: Report, figures: dict[str, bytes]) -> str:
    """Renders the report as HTML. `figures` maps captions to SVG."""
    method = re.sub("`(.+?)`", r"<em>\1</em>", html.escape(report.method))
    parts = [f"<h1>{report.title}</h1><p>{method}</p>", _list([*report.notes, *report.warnings])]
    if report.failures:
        parts += ["<h2>Failed runs</h2>", _list(_failures(report))]
    for table in [*report.overviews, *report.cost_tables, report.settings]:
        parts += [f"<h2>{html.escape(table.title)}</h2>", _html_table(table)]
    for caption, svg in figures.items():
        image = f'<img alt="{html.escape(caption)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        parts.append(f"<figure>{image}<figcaption>{html.escape(caption)}</figcaption></figure>")
    parts.append("<h2>Every comparison</h2>")
    for table in report.details:
        parts.append(f"<details open><summary>{html.escape(table.title)}</summary>{_html_table(table)}</details>")
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{report.title}</title>'
    return "\n".join([f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>', *parts, "</html>\n"])


def _html_table(table: Table) -> str:
    def cell(text: str, column: str) -> str:
        found = (name for name, mark in MARKS.items() if mark in text or (column == "verdict" and text == name))
        return f'<td class="{next(found, "")}">{html.escape(text)}</td>'

    header = "".join(f"<th>{html.escape(name)}</th>" for name in table.header)
    rows = "".join(
        f"<tr><th>{html.escape(name)}</th>{''.join(map(cell, others, table.header[1:]))}</tr>"
        for name, *others in table.rows
    )
    grid = f'<div class="table"><table><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table></div>'
    return grid + _list(table.notes, "notes")


def _list(lines: Iterable[str], kind: str = "") -> str:
    items = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
    return items and f'<ul class="{kind}">{items}</ul>'


# LaTeX.


def latex(tables: Iterable[Table]) -> str:
    def text(plain: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(plain.split()))

    def stacked(name: str) -> str:
        return r"\shortstack{" + r"\\".join(map(text, name.split(": "))) + "}"

    lines = [r"% It needs \usepackage{adjustbox,amssymb,booktabs}."]
    for table in tables:
        lines += [r"\begin{table*}", r"\centering", rf"\caption{{{text('. '.join([table.title, *table.notes[:1]]))}}}"]
        lines += [r"\adjustbox{max width=\linewidth}{%", rf"\begin{{tabular}}{{{'l' * len(table.header)}}}"]
        lines += [r"\toprule", " & ".join(map(stacked, table.header)) + r" \\", r"\midrule"]
        lines += [" & ".join(map(text, row)) + r" \\" for row in table.rows]
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""]
    if foreign := sorted(set(re.findall(_BEYOND_PDFLATEX, "".join(lines)))):
        need = f"needs XeLaTeX or LuaLaTeX, and a font that has {''.join(foreign[:20])}."
        logger.warning(f"The report's LaTeX {need}")
        lines.insert(1, f"% It also {need}")
    return "\n".join(lines)
