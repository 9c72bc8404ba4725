"""Writes a report's files: the page, Markdown, CSV, JSON, LaTeX and figures."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from triptych._support import atomic
from triptych._support.places import provenance
from triptych.data.files.writers import open_writer
from triptych.storage.run_folder import FORMAT
from triptych.studies.report.content import Report
from triptych.studies.report.figures import Figure, slug, task_figures
from triptych.studies.report.latex import engine_note, latex_figures, latex_file, latex_tables
from triptych.studies.report.markdown import markdown
from triptych.studies.report.page import Download, page
from triptych.views.canvas import as_bytes

logger = logging.getLogger(__name__)

SUFFIXES = ("html", "md", "csv", "json", "tex")
_PICTURES = ("pdf", "png", "svg")
_DPI, _MOST_PIXELS_DOWN = 200, 30_000


def write_report(report: Report, stem: Path) -> None:
    figures = report.figures | task_figures(report.judged)
    _remove_figures(stem, _earlier_figures(stem) - figures.keys())
    downloads = []
    for name, figure in figures.items():
        kinds = _PICTURES if name in report.figures else _PICTURES[:1]  # Each kind is drawn anew, and tasks are many.
        paths = [_write_figure(figure, stem.with_name(f"{stem.name}{name}.{kind}")) for kind in kinds]
        downloads.append(Download(figure.caption.partition(". ")[0], paths[:1] if name else paths[:2]))
    tables = latex_tables(report.summary_tables, stem.name)
    included = latex_figures({stem.name + name: figure.caption for name, figure in figures.items()})
    if engine := engine_note([*tables.values(), *included]):
        logger.warning(engine)
    atomic.write_text(tex := stem.with_suffix(".tex"), latex_file(tables.values(), "amssymb,booktabs", engine))
    figures_tex = stem.with_name(f"{stem.name}-figures.tex")
    atomic.write_text(figures_tex, latex_file(included, "amssymb,graphicx", engine))
    _write_rows(report.rows, stem.with_suffix(".csv"))
    downloads += [
        Download("All tables", [tex, stem.with_suffix(".csv")]),
        Download("The figures' captions", [figures_tex]),
    ]
    atomic.write_text(stem.with_suffix(".html"), page(report, downloads, list(tables.values()), engine))
    atomic.write_text(stem.with_suffix(".md"), markdown(report, stem.name))
    content = as_json(report) | {"figures": list(figures)}
    atomic.write_text(stem.with_suffix(".json"), json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def as_json(report: Report) -> dict[str, Any]:
    content = {
        "format": FORMAT,
        "comparisons": report.rows,
        "costs": {label: asdict(cost) for label, cost in report.costs.items()},
        "records": list(map(asdict, report.records)),
        "notes": report.notes,
        "failures": report.failures,
        **(asdict(report.origin) | {"command": str(report.command)} if report.origin else provenance()),
    }
    return json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no NaN.


def _write_figure(figure: Figure, path: Path) -> Path:
    dpi = min(_DPI, int(_MOST_PIXELS_DOWN / figure.picture.get_figheight()))
    with atomic.replacing(path) as file:
        file.write(as_bytes(figure.picture, path.suffix[1:], dpi=dpi, trim=False))
    return path


def _earlier_figures(stem: Path) -> set[str]:
    """Names the figures that an earlier report may have left, which would be taken for this one's."""
    names = {"-learning", "-lengths", "-cost"}
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads(stem.with_suffix(".json").read_bytes())["figures"]
        names |= {f"-{slug(str(name))}" for name in listed if name}
    return names


def _remove_figures(stem: Path, names: set[str]) -> None:
    for name in names:
        for kind in _PICTURES:
            stem.with_name(f"{stem.name}{name}.{kind}").unlink(missing_ok=True)


def _write_rows(rows: list[dict[str, Any]], path: Path) -> None:
    with atomic.replacing(path) as file, open_writer(file, ".csv", list(rows[0]), ",", for_excel=False) as write:
        for row in rows:
            write(list(row.values()))
