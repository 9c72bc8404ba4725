"""Running text for a language model. A file or a row is a document, and it is read in passages that splits can part."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from triptych.data.corpus import Corpus, CorpusFacts, TokenStore, encode_texts, write_tokens
from triptych.data.files import columns
from triptych.data.files.formats import is_table, is_text_file
from triptych.data.files.layout import data_entries, entries, is_paperwork, require_shards, walk
from triptych.data.files.table import Table
from triptych.data.loader import Batch
from triptych.data.options import option
from triptych.data.plan import ExamplePlan, Shard, evaluation_shards
from triptych.data.reader import Example, Reader
from triptych.data.text import join_fields, read_lines
from triptych.errors import require, require_range
from triptych.tasks.language_model.model import LanguageModelDescription, inputs_and_targets, pack
from triptych.tasks.text import TextDataModule, TextOptions

STARTS, CONTINUES = "starts", "continues"
"""A passage's target: its place in its document."""
_PASSAGE = 1000
# Just before white space, where tokenizers cut anyway, so that passages have the tokens of the whole text.
_CUTS = [re.compile(r"(?<=\S)[^\S\n]*\n"), re.compile(r"(?<=\S)\s")]

END_OF_TEXT = "<|endoftext|>"
_TOKENS_IN_EVALUATION_BATCH = 8192


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(TextOptions):
    text_column: str | list[str] | None = option(None, "table", "kept")
    """In a table, the text's column, or several to join. Default: the column named text, body or the like."""
    batch_tokens: int = option(4096, "batches")
    """Tokens in a batch, as whole windows of max_length, over all devices together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "batch_tokens", low=1)


def passages(lines: Iterable[str]) -> Iterator[str]:
    """Pieces of 1,000 to 3,000 characters, cut at a line's end if there is one. Joined, they are the stripped text."""
    text = ""
    for line in lines:
        text, start = f"{text}\n{line}" if text else line.lstrip(), 0
        while len(text) - start > 3 * _PASSAGE:
            found = (cut.search(text, start + _PASSAGE, start + 3 * _PASSAGE) for cut in _CUTS)
            end = next((match.start() for match in found if match), start + 3 * _PASSAGE)
            yield text[start:end]
            start = end
        text = text[start:]
    if text.strip():
        yield text.rstrip()


class TextReader(Reader[LanguageOptions]):
    least_needed = "Running text is cut into passages of 1,000 characters or more, so give at least 6,000."
    files_read = "Text files are read, but not the scripts beside them; tables are read only if there is no text file."

    def examples(self, split: str) -> Iterator[Example]:
        for part in self._parts(split):
            if isinstance(part, Table) or is_table(part):
                hint = columns.header_hint(columns.TEXT, chosen=columns.column_names(self.options.text_column))
                yield from self._from_table(self._open(part, hint), split)
            else:
                self._require_no_groups()
                self._use(part)
                lines = read_lines(part, self.options.encoding, lambda m: self.report.warn(m, "files are not UTF-8"))
                yield from _document(str(part), (line.replace("\xa0", " ") for line in lines))

    def _parts(self, split: str) -> list[Path | Table]:
        parts = self.source.parts[split]
        paths = [part for part in parts if isinstance(part, Path)]
        content = [entry for path in paths for entry in (data_entries(path) if path.is_dir() else [path])]
        files = [file for entry in content for file in walk(entry)]
        # Beside text files, a table is usually their catalogue.
        texts = [file for file in files if is_text_file(file) and not is_table(file)]
        if texts or not any(map(is_table, files)):  # Markdown beside nothing but a table describes that table.
            beside = [entry for path in paths if path.is_dir() for entry in entries(path) if entry.is_file()]
            if notes := {file for file in beside if file.suffix.lower() == ".md" and not is_paperwork(file)}:
                texts = sorted(notes.union(texts))
        used = texts or list(filter(is_table, files))
        require(used or not paths, f"{self.options.path} holds neither text files nor a table.")
        if used and not texts:
            require_shards(used)
        return [*(part for part in parts if isinstance(part, Table)), *used]

    def _from_table(self, table: Table, split: str) -> Iterator[Example]:
        names = columns.choose_text_columns(table, self.options.text_column, "--data.text_column")
        for row, group in self._rows(table, split, text=names):
            cells = [row.cells.get(name) for name in names]
            if any(isinstance(cell, dict | list | bytes) for cell in cells):
                self.report.bad(row.place, "its text is not a string")
            else:
                yield from _document(row.place, [join_fields(cells)], group)


def _document(place: str, lines: Iterable[str], group: str = "") -> Iterator[Example]:
    for number, passage in enumerate(passages(lines)):
        yield Example(place, passage, CONTINUES if number else STARTS, group)


class MarkedTextReader(TextReader):
    """GPT-2's marker ends a document, whatever the tokenizer. The white space around it stays, as in transformers."""

    def examples(self, split: str) -> Iterator[Example]:
        markers, has_ended = 0, False
        for passage in _with_whole_markers(super().examples(split)):
            for number, text in enumerate(passage.input.split(END_OF_TEXT)):
                markers, has_ended = markers + (number > 0), has_ended or number > 0 or passage.target == STARTS
                if text:
                    yield passage._replace(input=text, target=STARTS if has_ended else passage.target)
                    has_ended = False
        if markers:
            self.report.warn(f"{END_OF_TEXT} is read as the end of a document, and not as text ({markers:,} found).")


def _with_whole_markers(passages: Iterable[Example]) -> Iterator[Example]:
    """Where a passage was cut inside a marker, or in the white space before one, moves the cut to the marker's end."""
    held = None
    for passage in passages:
        if held and passage.target != STARTS:
            text, cut = held.input + passage.input, len(held.input)
            start = text.find(END_OF_TEXT, max(0, cut - len(END_OF_TEXT) + 1))
            if start >= 0 and not text[cut:start].strip():
                cut = start + len(END_OF_TEXT)
                held, passage = held._replace(input=text[:cut]), passage._replace(input=text[cut:])
        if held:
            yield held
        held = passage
    if held:
        yield held


class LanguageData(TextDataModule[LanguageOptions, LanguageModelDescription]):
    """The corpus holds passages. The rows of a batch are windows, which each split's passages are packed into."""

    task = "language_model"
    options_type, reader_type = LanguageOptions, MarkedTextReader
    is_running_text = True
    unit = "tokens"

    @cached_property
    def windows(self) -> TokenStore:
        return TokenStore(self.folder, "window")

    @cached_property
    def plan(self) -> ExamplePlan:
        rows = self._window_rows("train")
        if len(rows) > 1 and self.windows.lengths[rows[-1]] <= self.options.max_length:
            rows = rows[:-1]  # Every batch then holds full windows.
        per_batch = max(1, self.options.batch_tokens // self.options.max_length)
        return ExamplePlan(rows, per_batch, units=self.windows.lengths[rows] - 1)

    def evaluation_shards(self, split: str, rank: int, ranks: int) -> list[Shard]:
        per_batch = max(1, _TOKENS_IN_EVALUATION_BATCH // self.options.max_length)
        return evaluation_shards(self._window_rows(split), per_batch, rank, ranks)

    def evaluation_examples(self, rows: np.ndarray) -> list[Example]:
        """Windows, none of whose predictions are context only."""
        return [Example("", window, 0) for window in self.windows.take(rows)]

    def collate(self, rows: np.ndarray) -> Batch:
        return dict(zip(("inputs", "targets"), inputs_and_targets(self.windows.take(rows)), strict=True))

    def _window_rows(self, split: str) -> np.ndarray:
        counts = self.summary["windows"]
        first = sum(list(counts.values())[: list(counts).index(split)])
        return np.arange(first, first + counts[split])

    def describe(
        self, folder: Path, reader: TextReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[LanguageModelDescription, dict[str, Any]]:
        tokenizer = self.write_tokenizer(folder, corpus, ["input"], keep_layout=True)
        description = LanguageModelDescription(
            vocabulary_size=len(tokenizer),
            max_length=self.options.max_length,
            text_columns=reader.report.columns.get("text", []),
            control=self.control,
            generation=self.generation,
        )
        counts, tokens = dict.fromkeys(corpus.splits, 0), dict.fromkeys(corpus.splits, 0)

        def windows() -> Iterator[np.ndarray]:
            for split, rows in corpus.splits.items():
                starts = (place == STARTS for place in corpus.stream("target", rows))
                passages = zip(encode_texts(tokenizer, corpus.stream("input", rows)), starts, strict=True)
                for window in pack(
                    passages, description.max_length, description.control.end, None, description.opening
                ):
                    counts[split] += 1
                    tokens[split] += len(window) - 1
                    yield window

        write_tokens(folder, "window", windows())
        sizes = {"vocabulary_size": len(tokenizer), "max_length": description.max_length}
        return description, {**sizes, "tokens": tokens, "windows": counts}
