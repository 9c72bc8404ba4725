"""Reads running text. A file or a row is a document, and it is read in passages that splits can part."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

from triptych.data.files import columns
from triptych.data.files.kinds import is_table, is_text_file, refuse_unsupported, suffix_of
from triptych.data.files.layout import data_entries, entries, innermost, is_paperwork, require_shards, walk
from triptych.data.files.profiles import opened
from triptych.data.files.table import SAMPLE_ROWS, Table, columns_meant
from triptych.data.files.text import Unended, checked_text, join_fields, read_lines
from triptych.data.reader import Example, Group, Reader
from triptych.data.sources import Source, fetched, locate
from triptych.errors import require
from triptych.tasks.language_model.config import LanguageOptions

STARTS, CONTINUES = "starts", "continues"
"""A passage's target says whether it starts its document or continues it."""
_PASSAGE = 1000
_CHARACTERS_IN_SUBWORD = 5
"""English has under five in a token of GPT-2's or Llama's, and fewer with a smaller vocabulary."""
_LEAST_READ = 1 << 18
"""Fewer characters may be too few documents to split."""
_CUTS = [re.compile(r"(?<=\S)[^\S\n]*\n"), re.compile(r"(?<=\S)\s")]

_CODE = set(
    """.py .pyi .c .h .cc .cpp .hpp .cu .rs .go .java .kt .scala .swift .js .jsx .ts .tsx .rb .php .lua .jl .r .hs
    .ex .sh .sql .css .scss""".split()  # noqa: SIM905
)
_PROSE = {".md", ".markdown", ".rst", ".txt", ".toml", ".yaml", ".yml", ".cfg", ".html", ".cs", ".pl", ".ml"}
"""These files are read with source code. The last three are also language codes, so they are no sign of code."""
_CODE_LAYOUT = "a tree of source code"

SHAKESPEARE = "github:tiny-shakespeare"
_ADDRESS = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
_SHAKESPEARE_SPLITS = {"train": slice(1_003_854), "test": slice(1_003_854, None)}
"""These are nanoGPT's splits. Its published losses are on the last tenth, so that is the test split."""

END_OF_TEXT = "<|endoftext|>"


def passages(lines: Iterable[str]) -> Iterator[str]:
    """Cuts a text into pieces of 1,000 to 3,000 characters, at a line's end if it can. No inner character is lost."""
    text, gap = "", ""
    for line in lines:
        text, start = f"{text}{gap}{line}" if text else line.lstrip(), 0
        gap = "" if isinstance(line, Unended) else "\n"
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

    @cached_property
    def source(self) -> Source:
        """Locates the data. In a tree of source code, `tests/` and `train.py` are not splits."""
        if self.options.path == SHAKESPEARE:
            download = partial(fetched, address=_ADDRESS, title="Tiny Shakespeare")
            parts = _SHAKESPEARE_SPLITS.items()
            return Source({split: [download(f"tiny-shakespeare/{split}.txt", part=part)] for split, part in parts})
        path = Path(self.options.path).expanduser()
        inner = (
            innermost(path, self.reading, None, wrappers=False)
            if self.options.detect_layout and path.exists()
            else None
        )
        if inner and inner.is_dir() and not (inner / "train").is_dir() and _is_code(list(walk(inner))):
            return Source({"train": [inner]}, folder=inner, layout=[_CODE_LAYOUT])
        return locate(self.options, self.reading, wrappers=False, streams=self.options.max_tokens is not None)

    def read(self, split: str) -> Iterator[Example]:
        """Stops once there is enough text for data.max_tokens, and for the splits that may be carved from it."""
        options, characters = self.options, 0
        if not (options.max_tokens and self._is_preparing and split == "train"):
            yield from super().read(split)
            return
        enough = options.max_tokens * (_CHARACTERS_IN_SUBWORD if options.tokens == "subwords" else 1)
        shares = options.validation_fraction + options.test_fraction
        enough += min(round(enough * shares / (1 - shares)), 6 * _PASSAGE * options.max_held_out)
        for passage in super().read(split):
            yield passage
            if (characters := characters + len(passage.input)) >= max(enough, _LEAST_READ):
                self.report.found(f"the first {characters:,} characters, for data.max_tokens")
                return

    def examples(self, split: str) -> Iterator[Example]:
        for part in self._parts(split):
            if isinstance(part, Table) or is_table(part):
                hint = columns.header_hint(columns.TEXT, chosen=columns.column_names(self.options.text_column))
                table = opened(partial(self._open, part, split=split), hint, self.reading, self.options.header, None)
                yield from self._from_table(table, split)
            else:
                self._require_no_groups()
                self.report.found("text files")
                lines = read_lines(self._use(part), self.reading, any_length=True)
                yield from _document(str(part), (type(line)(line.replace("\xa0", " ")) for line in lines))

    def _parts(self, split: str) -> list[Path | Table]:
        parts = self.source.parts[split]
        paths = [part for part in parts if isinstance(part, Path)]
        if _CODE_LAYOUT in self.source.layout:
            return [file for file in walk(paths[0]) if suffix_of(file) in _CODE | _PROSE]
        content = [entry for path in paths for entry in (data_entries(path) if path.is_dir() else [path])]
        files = [file for entry in content for file in walk(entry)]
        # Beside text files, a table is usually their catalogue.
        texts = [file for file in files if is_text_file(file) and not is_table(file)]
        if texts or not any(map(is_table, files)):  # Markdown beside nothing but a table describes that table.
            beside = [entry for path in paths if path.is_dir() for entry in entries(path) if entry.is_file()]
            if notes := {file for file in beside if file.suffix.lower() == ".md" and not is_paperwork(file)}:
                texts = sorted(notes.union(texts))
        used = texts or list(filter(is_table, files))
        refuse_unsupported([] if used else files)
        require(used or not paths, f"{self.options.path} holds neither text files nor a table.")
        if used and not texts:
            require_shards(used)
        return [*(part for part in parts if isinstance(part, Table)), *used]

    def _from_table(self, table: Table, split: str) -> Iterator[Example]:
        chosen, groups = self.options.text_column, columns_meant(str(self.options.group_column), table.columns)
        names = columns.choose_text_columns(table, chosen, "--data.text_column", self.reading.unsettled, taken=groups)
        if self.options.rows_are_lines or (self.options.rows_are_lines is None and _holds_lines(table, names)):
            self._require_no_groups()
            self.report.found("a table of lines")
            self.report.use_columns(table.columns, text=names)
            yield from _document(table.name, self._lines(table, names))
            return
        for row, group in self._rows(table, split, text=names):
            cells = [row.cells.get(name) for name in names]
            if any(isinstance(cell, dict | list | bytes) for cell in cells):
                self.report.bad(row.place, "its text is not a string")
            else:
                yield from _document(row.place, [join_fields(cells)], group)

    def _lines(self, table: Table, names: list[str]) -> Iterator[str]:
        for row in table.rows():
            cells = [row.cells.get(name) or "" for name in names]
            if row.problem or not all(isinstance(cell, str) for cell in cells):
                self.report.bad(row.place, row.problem or "its text is not a string")
            else:
                yield checked_text(" ".join(cell.removesuffix("\n") for cell in cells))


def _holds_lines(table: Table, names: list[str]) -> bool:
    """Tells whether each row is one line with its line break, or is empty, as in the hub's WikiText."""
    cells = [row.cells.get(names[0]) or "" for row in itertools.islice(table.rows(), SAMPLE_ROWS)]
    lines = [cell for cell in cells if not isinstance(cell, str) or cell.strip()]
    are_lines = all(isinstance(line, str) and line.find("\n") == len(line) - 1 for line in lines)
    return len(table.columns) == 1 and are_lines and 0 < len(lines) < len(cells)


def _is_code(files: list[Path]) -> bool:
    """Tells whether the files hold more code than other text. Markdown is other text only beside a script or two."""
    code = [file for file in files if suffix_of(file) in _CODE]
    kinds = {"", ".txt", ".raw", ".tokens", *[".md"] * (len(code) < 3)}
    others = [file for file in files if (is_table(file) or suffix_of(file) in kinds) and not is_paperwork(file)]
    ours, theirs = (sum(file.stat().st_size for file in own if file.is_file()) for own in (code, others))
    return ours > theirs


def _document(place: str, lines: Iterable[str], group: Group = "") -> Iterator[Example]:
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
            self.report.found(f"documents that end at {END_OF_TEXT} ({markers:,} found)")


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
