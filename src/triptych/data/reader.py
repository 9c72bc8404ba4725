"""Turns the files of a data set into a stream of examples, with a report of what was skipped."""

import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from triptych.data.files.archives import is_archive
from triptych.data.files.columns import LABEL, column_names, obvious_columns
from triptych.data.files.formats import open_table
from triptych.data.files.kinds import WORKBOOKS, is_table, suffix_of
from triptych.data.files.layout import SCRIPTS, SPLITS, data_entries, entries, folder_split, is_paperwork, walk
from triptych.data.files.names import entity_of, is_shared_text, names_a_kind
from triptych.data.files.reading import Reading
from triptych.data.files.split_column import SplitColumn, find_split_column, is_sure
from triptych.data.files.table import HeaderHint, Row, Table, columns_meant, match_column, plain
from triptych.data.files.text import cell_text
from triptych.data.options import DataOptions, having_role
from triptych.data.report import Report
from triptych.data.sources import Part, Source, locate
from triptych.data.splits import draw
from triptych.errors import listing, require

_MOST_COLUMNS_TRIED = 20
"""In a wider table, only a column's name can make it a group."""


Options = TypeVar("Options", bound=DataOptions)


class Stored(NamedTuple):
    """Stands for an input that the reader has written into the prepared folder itself."""

    address: str
    digest: int
    """The hash of the content as the model reads it."""
    source_digest: int
    """The hash of the original input, which no setting changes."""


class SharedText(str):
    """The name of a column whose texts recur in several examples, as a premise does."""


Group = str | Mapping[str, str]
"""A group is what related examples share, such as a patient's id. A mapping holds guesses, one for each column."""


class Example(NamedTuple):
    place: str
    """The file and line, for messages."""
    input: Any
    target: Any
    """The target is a text, or a list of label keys."""
    group: Group = ""
    other_references: Sequence[str] = ()
    """These are further right answers. They count in BLEU and chrF, and are not trained on."""

    @property
    def references(self) -> list[str]:
        return [self.target, *self.other_references]


class Reader(ABC, Generic[Options]):
    """Streams a task's examples from wherever `options.path` points."""

    least_needed: ClassVar[str] = ""
    """An error adds this sentence when there are too few examples to split."""
    files_read: ClassVar[str] = ""
    """A warning adds this sentence when some files are not read."""
    least_columns: ClassVar[int] = 1
    """An example needs this many columns. In a table with no more, only a name such as `split` marks splits."""
    has_classes = True
    """It is true if a target that is a list names classes. It is settled once the first example is read."""

    def __init__(self, options: Options) -> None:
        require(options.path, "data.path is not set: give a file, a folder or a hub id with --data.path.")
        self.options = options
        self.report = Report(options.skip_bad)
        self.reading = Reading(
            options.encoding,
            options.quoting,
            is_former=options.rules < 3,
            note=self.report.found,
            warn=self.report.warn,
        )
        self.familiar_columns: dict[str, Any] = {}
        """Maps options to the columns of training. New data may use them, or have obvious ones of its own."""
        for name in ("encoding", "group_column"):
            if chosen := getattr(options, name):
                self.reading.settle(name, chosen)
        self._used_files: set[str] = set()
        self._split_columns: dict[tuple[str, ...], SplitColumn | None] = {}
        """Caches each table's split column, keyed by the table's name and columns."""
        self._marked: set[str] = set()
        """The splits that a column marks in the tables that were read. A table may be opened and then passed over."""
        self._is_preparing = False
        """It is true if the examples are read for training, and not for scoring a trained model."""
        self._reads_marked_rows = False

    @cached_property
    def source(self) -> Source:
        return locate(self.options, self.reading)

    @property
    def versions(self) -> Sequence[str]:
        """Names what the examples depend on besides the files."""
        return self.source.versions

    def files(self) -> Iterable[Path]:
        """Returns every file whose change would change the examples."""
        return self.source.files()

    def splits(self) -> Iterator[tuple[str, Iterator[Example]]]:
        """Yields each split with its examples. Train comes first, and must be consumed before the next split."""
        require("train" in self.source.parts, f"{self.options.path} has no training split: name one 'train'.")
        self._is_preparing = True
        for split in SPLITS:
            if split in self.source.parts:
                yield split, self.read(split)
            if split in self._marked_splits():
                yield split, self.read_marked(split)
        if self.source.folder:
            self._pass_over(entry for entry in entries(self.source.folder) if not self._was_unpacked(entry))

    @abstractmethod
    def examples(self, split: str) -> Iterator[Example]:
        """Yields all of a split's examples, from the files or tables in `self.source.parts[split]`."""

    def read(self, split: str) -> Iterator[Example]:
        return self._drawn(split, type(self).examples)

    def read_marked(self, split: str) -> Iterator[Example]:
        """Yields the rows of the training tables that a split column assigns to this held-out split."""
        whole = self.source
        sections = {split: whole.sections["train"]} if whole.sections else {}
        self.source = replace(whole, parts={**whole.parts, split: whole.parts["train"]}, sections=sections)
        self._reads_marked_rows = True
        try:
            yield from self.read(split)
        finally:
            self.source, self._reads_marked_rows = whole, False

    def find_marked_splits(self) -> list[str]:
        """Finds which held-out splits a column of the training tables marks, before any split is read."""
        examples = self._lookahead().examples("train")
        next(examples, None)
        if self._marked:
            deque(examples, 0)  # A later shard may hold another split.
        return self._marked_splits()

    def _marked_splits(self) -> list[str]:
        return [split for split in SPLITS[1:] if split in self._marked]

    def table_rows(self, split: str, **roles: str) -> Iterator[tuple[str, list[str], Group]]:
        """Yields each table row's place, its text in the columns that `roles` name, and its group."""
        for part in self.source.parts[split]:
            is_folder = isinstance(part, Path) and part.is_dir()
            for file in filter(is_table, data_entries(part)) if is_folder else [part]:  # type: ignore[arg-type]
                table = self._open(file, HeaderHint(frozenset(map(plain, roles.values()))), split)
                names = {role: match_column(name, table.columns, table.name) for role, name in roles.items()}
                for row, group in self._rows(table, split, **{role: [name] for role, name in names.items()}):
                    yield row.place, [cell_text(row.cells.get(name)) for name in names.values()], group

    def _lookahead(self) -> Self:
        """Returns a second reader of this source for looking ahead, so that nothing is reported or counted twice."""
        reader = type(self)(self.options)
        reader.source, reader.report.skip_bad = self.source, True
        reader.reading.settled |= self.reading.settled
        reader._split_columns, reader._is_preparing = self._split_columns, self._is_preparing
        reader._marked, reader._reads_marked_rows = self._marked, self._reads_marked_rows
        return reader

    def _drawn(self, split: str, examples: Callable[[Self, str], Iterator[Example]]) -> Iterator[Example]:
        """Yields the sample of `examples` that data.max_train or data.max_test keeps."""
        limit = getattr(self.options, f"max_{split}", None)
        found = examples(self, split)
        if limit is not None:
            ahead = self._lookahead()
            strata = (
                str(e.target) if isinstance(e.target, list) and ahead.has_classes else ""
                for e in examples(ahead, split)
            )
            chosen = draw(strata, limit, self.options.split_seed)
            # A missing test split is carved from all the examples, so in that case the sample is drawn afterwards.
            if split != "train" or not self._is_preparing or self.options.rules == 2 or ahead._has_test():
                found = itertools.compress(found, chosen)
        yield from found
        unread = self._pass_over(part for part in self.source.parts[split] if isinstance(part, Path))
        if names := [
            _short_name(file, split) for file in unread if not is_paperwork(file) and file.suffix not in SCRIPTS
        ]:
            count = "1 file is" if len(names) == 1 else f"{len(names):,} files are"
            self.report.warn(f"{count} not read for the {split} split ({listing(names, 3)}). {self.files_read}")

    def _has_test(self) -> bool:
        """Tells whether the data has test examples. Call it once train has been read.

        A competition's test split has no labels, and so gives no examples.
        """
        return "test" in self._marked_splits() or ("test" in self.source.parts and any(self.examples("test")))

    def _was_unpacked(self, entry: Path) -> bool:
        parts = (part for parts in self.source.parts.values() for part in parts if isinstance(part, Path))
        return is_archive(entry) and any(entry.name in part.parts for part in parts)

    def _use(self, file: Path) -> Path:
        """Notes that a file is read. Every other file among the data is counted as passed over."""
        self._used_files.add(_identity(file))
        return file

    def _pass_over(self, paths: Iterable[Path]) -> list[Path]:
        """Counts the unread files in and below `paths`, and returns those that were not counted before."""
        unread = []
        for path in paths:
            with contextlib.suppress(PermissionError):  # An unreadable folder beside the data is no reason to stop.
                for file in walk(path, dotted=True):
                    if _identity(file) not in self._used_files and str(file) not in self.report.passed_over:
                        self.report.passed_over.add(str(file))
                        unread.append(file)
        return unread

    def _open(self, part: Part, hint: HeaderHint, split: str = "train") -> Table:
        """Opens a table. If a column marks the splits, only this split's rows are kept."""
        if not isinstance(table := part, Table):
            section = self.source.sections.get(split, self.options.sheet if suffix_of(table) in WORKBOOKS else None)
            table = open_table(self._use(table), hint, self.reading, section)
        if split != "train" and not self._reads_marked_rows:  # The file's name has already decided its split.
            return table
        column = self._split_column(table)
        return column.rows_of(table, split) if column else table

    def _split_column(self, table: Table) -> SplitColumn | None:
        options, key = self.options, (table.name, *table.columns)
        if options.split_column is False or (options.rules == 2 and self._is_preparing):
            return None
        if key not in self._split_columns:
            self._split_columns[key] = self._find_split_column(table)
        return self._split_columns[key]

    def _find_split_column(self, table: Table) -> SplitColumn | None:
        options = self.options
        chosen = (getattr(options, name) for name in having_role(options, "table") if name.endswith("_column"))
        named = [name for choice in (*chosen, *self.familiar_columns.values()) for name in column_names(choice)]
        taken = {column for name in named for column in columns_meant(name, table.columns)}
        taken.update(obvious_columns(table, LABEL))
        has_spare_columns = len(table.columns) > self.least_columns
        free = [name for name in table.columns if name not in taken and (has_spare_columns or is_sure(name))]
        return find_split_column(table, str(options.split_column or ""), free)

    def _rows(self, table: Table, split: str, **roles: Sequence[str]) -> Iterator[tuple[Row, Group]]:
        """Yields the usable rows, each with its group. `roles` names the columns that the caller reads."""
        marks = self._split_columns.get((table.name, *table.columns))
        named = {role: list(names) for role, names in roles.items()} | {"split": list(marks.names) if marks else []}
        self._marked.update(marks.splits if marks else ())
        chosen = self._chosen_group(table, split)
        guessed = [] if self.options.group_column is not None else _likely_groups(table, named)
        self.report.found(table.kind if table.has_header else f"{table.kind} without a header")
        self.report.use_columns(table.columns, **named, group=chosen)
        table.require_values(itertools.chain(*named.values(), chosen), self.reading)
        for row in table.rows():
            if row.problem:
                self.report.bad(row.place, row.problem)
            elif chosen and not row.is_blank:
                yield row, cell_text(row.cells.get(chosen[0]))
            elif not row.is_blank:
                yield row, {name: _group_text(row.cells.get(name)) for name in guessed}

    def _chosen_group(self, table: Table, split: str) -> list[str]:
        """Finds data.group_column in a table. Only the tables that splits are carved from must have it."""
        if self.options.group_column is False or not (name := self.group_column):
            return []
        if self.options.group_column and self._is_preparing and split == "train":
            return [match_column(name, table.columns, table.name, "--data.group_column")]
        return columns_meant(name, table.columns)[:1]

    @property
    def group_column(self) -> str | None:
        """Gives the one that the user has named, for this run or for the model that it starts from."""
        return self.options.group_column or self.reading.settled.get("group_column")  # type: ignore[return-value]

    def _require_no_groups(self) -> None:
        if not self._is_preparing:
            return
        for name in ("group_column", "split_column"):
            require(not getattr(self.options, name), f"data.{name} needs a table, and {self.options.path} holds none.")


def _likely_groups(table: Table, roles: Mapping[str, list[str]]) -> list[str]:
    """Gives the columns that may form groups. `Groups` decides from all their values which of them do."""
    used = {name for names in roles.values() for name in names}
    free = [name for name in table.columns if name not in used and not names_a_kind(name)]
    is_pair = "pair" in roles
    texts = [name for name in table.columns if is_shared_text(name) and (is_pair or name in free)]
    texts += roles["text"][-1:] if is_pair else []
    others = [name for name in free if entity_of(name) or len(free) <= _MOST_COLUMNS_TRIED]
    return [*(name for name in others if name not in texts), *map(SharedText, dict.fromkeys(texts))]


def _group_text(cell: object) -> str:
    return cell_text(cell) if isinstance(cell, str | int | float) else ""


def _identity(file: Path) -> str:
    return os.path.normpath(file.absolute())


def _short_name(file: Path, split: str) -> str:
    """Names a file for a message, with its folder if that is another split's, such as `test/1.png` beside train."""
    other, rest = folder_split(file.parent)
    return file.name if other in (None, split) or rest else f"{file.parent.name}/{file.name}"
