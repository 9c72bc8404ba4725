from functools import cached_property
from pathlib import Path
from typing import Any

from triptych.data.files.formats import suffix_of
from triptych.data.files.table import HeaderHint, Table
from triptych.data.options import DocumentOptions
from triptych.data.readers import columns
from triptych.data.readers.classification import ClassificationReader
from triptych.data.readers.newsgroups import NEWSGROUPS, newsgroups_source
from triptych.data.sources import Source
from triptych.errors import require
from triptych.preprocessing.columns import plain
from triptych.preprocessing.images import IMAGE_SUFFIXES
from triptych.preprocessing.text import join_fields, read_document

_HEADINGS = ("subject", "title", "headline")
_NOT_TEXT = IMAGE_SUFFIXES | {
    ".heic",
    ".heif",
    ".pdf",
    ".doc",
    ".docx",
    ".odt",
    ".xls",
    ".xlsx",
    ".ppt",
    ".pptx",
    ".zip",
    ".parquet",
}


def is_text_file(file: Path) -> bool:
    return suffix_of(file) not in _NOT_TEXT


class DocumentReader(ClassificationReader[DocumentOptions]):
    input_role = "text"

    @cached_property
    def source(self) -> Source:
        return newsgroups_source() if self.options.path == NEWSGROUPS else super().source

    @property
    def header_hint(self) -> HeaderHint:
        return columns.header_hint(
            columns.TEXT, columns.LABEL, chosen=self._named_columns("text_column", "label_column")
        )

    def _input_columns(self, table: Table) -> list[str]:
        chosen = self._chosen("text_column", table)
        names = columns.choose_text_columns(table, chosen, "--data.text_column")
        if not chosen and (heading := next((name for name in table.columns if plain(name) in _HEADINGS), None)):
            self.report.warn(
                f"The column {heading!r} is not read. To add it, set --data.text_column '{heading},{names[0]}'."
            )
        return names

    def _row_input(self, table: Table, values: list[Any]) -> list[Any]:
        return values

    def _is_example(self, file: Path) -> bool:
        return is_text_file(file)

    def _load(self, raw: Path | list[Any]) -> str:
        if isinstance(raw, Path):
            text = read_document(raw, self.options.encoding, lambda m: self.report.warn(m, "files are not UTF-8"))
        else:
            require(not any(isinstance(value, dict | list | bytes) for value in raw), "its text is not a string")
            text = join_fields(raw)
        require(text, "it has no text")
        return text
