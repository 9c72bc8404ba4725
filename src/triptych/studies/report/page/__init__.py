"""Renders a report as one offline page. It reads without its script, which only swaps, opens and copies."""

import base64
import gzip
import hashlib
import json
import mimetypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from triptych.studies.origin import without_folders
from triptych.studies.report import columns, tables, wording
from triptych.studies.report.advice import next_step
from triptych.studies.report.content import Report
from triptych.studies.tuning import SOLVED, STILL_RISING
from triptych.studies.verdicts import VERDICTS
from triptych.views.curves import COLOURS, MOST_BANDS

_MOST_COMPARISONS = 20_000
"""The page holds the comparisons with every baseline, unless they are more than this."""


class Download(NamedTuple):
    title: str
    paths: list[Path]


def page(report: Report, downloads: Sequence[Download], latex: Sequence[str], engine: str = "") -> str:
    """Renders the page. It embeds the downloads, so that it can be sent alone.

    `latex` has each summary table's source, and `engine` says what that needs if pdflatex will not do.
    """
    style, script = (files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    variants = {record.label: record.variant for record in report.records}
    others = [label for label in report.labels[1:] if label in variants]
    if len(others) * len(report.comparisons) > _MOST_COMPARISONS:
        others = []
    template = _environment().get_template("page.html")
    return template.render(
        report=report,
        others={label: _packed(replace(report, baseline=variants[label])) for label in others},
        downloads=downloads,
        latex=latex,
        engine=engine,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _packed(report: Report) -> str:
    """Renders the parts of the page that depend on the baseline. They repeat so much that they shrink tenfold."""
    macros: Any = _environment().get_template("verdicts.html").module
    parts = {"conclusion": macros.conclusion(report), "verdicts": macros.verdicts(report)}
    return base64.b64encode(gzip.compress(json.dumps(parts).encode(), 6, mtime=0)).decode()


def _address(path: Path) -> str:
    kind = mimetypes.guess_type(path.name)[0] or "text/plain"
    return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(columns=columns, tables=tables, wording=wording, next_step=next_step)
    environment.globals.update(MARKS=columns.MARKS, VERDICTS=VERDICTS, COLOURS=COLOURS, MOST_BANDS=MOST_BANDS)
    environment.globals["ENDINGS"] = {SOLVED: "solved", STILL_RISING: "still improving"}
    environment.filters.update(address=_address, without_folders=without_folders)
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}%"
    return environment
