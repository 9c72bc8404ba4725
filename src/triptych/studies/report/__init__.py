"""This package turns a study's records into a page, tables and figures that lead with the verdicts."""

from triptych.studies.report.columns import shown
from triptych.studies.report.content import Report
from triptych.studies.report.files import SUFFIXES, as_json, write_report
from triptych.studies.report.markdown import escaped, markdown_table
from triptych.studies.report.tables import Table

__all__ = ["SUFFIXES", "Report", "Table", "as_json", "escaped", "markdown_table", "shown", "write_report"]
