"""What document and image data share: labelled tables, one folder per class, and the summary of the classes."""

import itertools
import re
import shlex
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from triptych.data.corpus import Corpus, CorpusFacts
from triptych.data.files import columns
from triptych.data.files.formats import is_table
from triptych.data.files.layout import data_entries, folder_split, require_shards, walk
from triptych.data.files.table import HeaderHint, Row, Table, plain
from triptych.data.options import USUAL_FRACTION, DataOptions, option
from triptych.data.reader import Example, Reader
from triptych.data.sources import Part
from triptych.errors import InputError, listing, require, require_range
from triptych.tasks.classification.classes import Classes, Label, label_key
from triptych.tasks.classification.labels import LabelSet

_ROWS_THAT_SHOW_VECTORS = 1000
_IMBALANCE = 5


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(DataOptions):
    label_column: str | None = option(None, "table", "column")
    """Default: the column named label, class, category or the like."""
    label_separator: str | None = None
    """Splits a cell into several labels, such as ';'. Cells that hold lists need none."""
    literal_labels: bool = option(False, "kept", former=True)
    """Take labels for names of classes even if they look like real numbers, vectors of 0 and 1, or split folders."""
    exclude_classes: str | list[str] | None = None
    """Classes to leave out of every split, such as unsup or spam,other."""
    min_validation: int = option(0, "preparation")
    """Train on everything if the usual validation split would have fewer examples than this."""
    batch_size: int = option(32, "batches")
    """Examples in a batch, over all devices together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "batch_size", low=1)
        require(self.label_separator != "", "data.label_separator cannot be empty.")
        require_range(self, "data.", "min_validation", low=0)

    def carves_validation(self, examples: int) -> bool:
        return self.validation_fraction != USUAL_FRACTION or examples * USUAL_FRACTION >= self.min_validation


Options = TypeVar("Options", bound=ClassificationOptions)


class ClassificationReader(Reader[Options]):
    input_role: str
    files_read = "A folder's table is read with the files that it names or, without one, the examples in class folders."

    def __init__(self, options: Options, known: Classes | None = None) -> None:
        """With `known`, as when scoring a trained model, no split may add a class."""
        super().__init__(options)
        self.labels = LabelSet(options.label_separator)
        self.is_closed = known is not None
        self._excluded = {name.strip() for name in columns.column_names(options.exclude_classes)}
        self._excluded_found: set[str] = set()
        self._may_be_quantity = False
        if known:
            self.labels.add(known.labels, "")
            self.labels.multilabel |= known.multilabel

    @property
    @abstractmethod
    def header_hint(self) -> HeaderHint: ...

    @abstractmethod
    def _input_columns(self, table: Table) -> list[str]: ...

    @abstractmethod
    def _row_input(self, table: Table, values: list[Any]) -> Any:
        """An example's input, from the cells of its input columns."""

    @abstractmethod
    def _is_example(self, file: Path) -> bool: ...

    @abstractmethod
    def _load(self, raw: Any) -> Any:
        """From what `_row_input` gave, or a class folder's file. Raises InputError with the cause if it is unusable."""

    def read(self, split: str) -> Iterator[Example]:
        adds_no_class = self.is_closed or split != "train"
        for place, raw, written, group, _ in self._to_load(split):
            labels = list(map(self.labels.as_known, written)) if written and adds_no_class else written
            keys = list(dict.fromkeys(map(label_key, labels or [])))
            unseen = [key for key in keys if key not in self.labels.written]
            if labels is None:
                self.report.bad(place, "it has no label")
            elif unseen and adds_no_class:
                self.report.bad(
                    place, f"the label {unseen[0]!r} is not among training's {listing(self.labels.written, 6)}"
                )
            elif (loaded := self._guarded(place, raw)) is not None:
                self.labels.add(labels, place)
                yield Example(place, loaded, keys, group)
        if not adds_no_class:
            self._settle_classes()

    def examples(self, split: str) -> Iterator[Example]:
        """Examples whose input is not loaded yet, and whose target is a list of labels or None."""
        for part in self._parts(split):
            if isinstance(part, Path) and part.is_dir():
                yield from self._from_class_folders(part, split)
            else:
                yield from self._from_table(self._open(part, self.header_hint), split)

    def _to_load(self, split: str) -> Iterator[Example]:
        return self._drawn(split, type(self).examples)

    def _lookahead(self) -> Self:
        reader = super()._lookahead()
        reader.labels.places, reader.is_closed = self.labels.places, self.is_closed
        reader.familiar_columns = self.familiar_columns
        return reader

    def _is_excluded(self, label: Label) -> bool:
        if found := label_key(label) in self._excluded:
            self._excluded_found.add(label_key(label))
        return found

    def _settle_classes(self) -> None:
        """Once train is read."""
        self.labels.add([label for label in self.labels.places if not self._is_excluded(label)], self.options.path)
        chosen = self.options.exclude_classes or []
        if isinstance(chosen, str):
            chosen = [chosen] if chosen in self._excluded_found else chosen.split(",")
        unknown = [name for name in chosen if name.strip() not in self._excluded_found]
        require(
            not unknown,
            f"data.exclude_classes names {listing(unknown)}, and the classes are {listing(self.labels.written)}.",
        )
        if self._may_be_quantity:
            place = f"{self.options.path}: the column {self.report.columns['label'][0]!r}"
            self.labels.require_classes(place, self.report.warn)

    def _parts(self, split: str) -> list[Part]:
        """The split's tables if it has any, else its folders of classes."""
        parts: list[Part] = []
        for part in self.source.parts[split]:
            content = data_entries(part) if isinstance(part, Path) and part.is_dir() else []
            parts += [entry for entry in content if is_table(entry)] or [part]
        if paths := [part for part in parts if isinstance(part, Path)]:
            require_shards(paths)
        return parts

    def _from_table(self, table: Table, split: str) -> Iterator[Example]:
        inputs, chosen = self._input_columns(table), self._chosen("label_column", table)
        if split == "test" and not self.is_closed and not self._has_labels(table):
            self.report.warn(f"{table.name} has no labels, so it is not read: a test split is carved from train.")
            if Path(table.name) in self.source.files():
                self.report.passed_over.add(table.name)
            return
        label = columns.choose_column(table, chosen, columns.LABEL, "--data.label_column")
        require(label not in inputs, f"The column {label!r} cannot be both the {self.input_role} and the label.")
        class_names = table.class_names.get(label)
        if (split == "train" or self.is_closed) and not self.options.literal_labels and not self.labels.places:
            cells = (row.cells.get(label) for row in itertools.islice(table.rows(), _ROWS_THAT_SHOW_VECTORS))
            self.labels.detect_vectors(cells, class_names, f"{table.name}: the column {label!r}")
            self._may_be_quantity = class_names is None
        for row, group in self._rows(table, split, **{self.input_role: inputs, "label": [label]}):
            if self._repeats_header(row, [*inputs, label]):
                self.report.warn(f"{row.place} repeats the header, and is not read.", kind="rows repeat the header")
                continue
            raw = self._row_input(table, [row.cells.get(name) for name in inputs])
            if fault := self.labels.fault(row.cells.get(label)):
                self.report.bad(row.place, fault)
                continue
            labels = self.labels.parse(row.cells.get(label), class_names)
            kept = labels and [label for label in labels if not self._is_excluded(label)]
            if kept or not labels:
                yield Example(row.place, raw, kept, group)

    def _chosen(self, option: str, table: Table) -> Any:
        familiar = self.familiar_columns.get(option)
        names = columns.column_names(familiar)
        # Joined columns have no obvious stand-in: with one of them missing, the scores would fall unexplained.
        applies = len(set(names)) > 1 or any(plain(name) in map(plain, table.columns) for name in names)
        return getattr(self.options, option) or (familiar if applies else None)

    def _named_columns(self, *options: str) -> list[str]:
        choices = [*(getattr(self.options, option) for option in options), *self.familiar_columns.values()]
        return [name for choice in choices for name in columns.column_names(choice)]

    def _has_labels(self, table: Table) -> bool:
        """False for a competition's test set, whose label column is absent or empty."""
        chosen = self.options.label_column
        found = columns.obvious_columns(table, [[plain(chosen)]] if chosen else columns.LABEL)
        if not found:
            return len(table.columns) >= self._training_width
        return any(self.labels.parse(row.cells.get(found[0]), table.class_names.get(found[0])) for row in table.rows())

    @property
    def _training_width(self) -> int:
        return sum(map(len, self.report.columns.values())) + len(self.report.ignored_columns)

    @staticmethod
    def _repeats_header(row: Row, names: list[str]) -> bool:
        return all(isinstance(cell := row.cells.get(name), str) and cell.strip() == name for name in names)

    def _from_class_folders(self, folder: Path, split: str) -> Iterator[Example]:
        self._require_no_groups()
        classes = [entry for entry in data_entries(folder) if entry.is_dir()]
        if not classes and split == "test" and not self.is_closed:
            self.report.warn(f"{folder} has no class folders, so it is not read: a test split is carved from train.")
            self._pass_over([folder])
            return
        require(
            classes, f"{folder} holds neither a table (CSV, TSV, JSON Lines, Parquet, xlsx) nor a folder per class."
        )
        self._check_class_folders(folder, classes)
        require(
            any(self._is_example(file) for class_folder in classes for file in walk(class_folder)),
            f"The folders in {folder} hold no {self.input_role} files. Is --config the one for this kind of data?",
        )
        for class_folder in classes:
            if self._is_excluded(class_folder.name):
                self._pass_over([class_folder])
                continue
            files = list(walk(class_folder))
            if not files:
                self.report.warn(f"{class_folder} is empty.", kind="folders are empty")
            for file in filter(self._is_example, files):
                yield Example(str(file), self._use(file), self.labels.parse(class_folder.name))

    def _check_class_folders(self, folder: Path, classes: list[Path]) -> None:
        """Splits that were not recognised must not pass for classes."""
        if self.options.literal_labels:
            return
        inner = {path: {entry.name for entry in data_entries(path) if entry.is_dir()} for path in classes}
        named = {path: name[0] for path in classes if (name := folder_split(path))[0] and not name[1]}
        shared = sorted(set.intersection(*inner.values())) if len(classes) > 1 else []
        how = "Splits are folders named train, validation and test, each with a folder per class."
        if splits := [path.name for path in named if any(inner[path] & inner[c] for c in classes if c != path)]:
            raise InputError(
                f"{folder}: the folder {splits[0]!r} looks like a split, and would be read as a class. {how} "
                "If it is a class, set --data.literal_labels true."
            )
        if len(shared) > 1 or len(set(named.values())) > 1:
            inside = f", though each holds {listing(shared, 3)}" if len(shared) > 1 else ""
            names = listing((path.name for path in (classes if inside else named)), 3)
            self.report.warn(f"{folder}: the folders {names} are read as classes{inside}. {how}")

    def _guarded(self, place: str, raw: Any) -> Any:
        try:
            return self._load(raw)
        except InputError as error:
            self.report.bad(place, str(error).removeprefix(place).lstrip(", ").removesuffix("."))
            return None


def describe_classes(
    reader: ClassificationReader[Any], corpus: Corpus, facts: CorpusFacts
) -> tuple[Classes, dict[str, Any]]:
    """The classes, and what the summary says of them."""
    labels, multilabel = reader.labels.in_order(), reader.labels.multilabel
    keys = list(map(label_key, labels))
    counts = {split: [found.get(key, 0) for key in keys] for split, found in facts.label_counts.items()}
    reader.labels.warn_of_lookalikes(reader.report.warn)
    # A carved split has every class that is large enough, so only the data's own can show that one is amiss.
    held_out = next(
        (split for split in ("test", "validation") if split not in facts.carved and len(corpus.splits[split])), None
    )
    if held_out:
        doubtful = [key for key, count in zip(keys, counts[held_out], strict=True) if not count]
        cause = f"There are no {held_out} examples of {listing(doubtful, 6)}"
    else:
        doubtful = [key for key in keys if re.fullmatch("unsup(ervised)?|unlabell?ed", key, re.IGNORECASE)]
        cause = f"The examples of {listing(doubtful)} may have no label"
    if doubtful:
        names = shlex.quote(",".join(doubtful[:6]))
        reader.report.warn(f"{cause}. To leave out what is not a class, set --data.exclude_classes {names}.")
    most, fewest = max(counts["train"]), min(counts["train"])
    if most >= _IMBALANCE * fewest:
        reader.report.warn(
            f"Classes have from {fewest:,} to {most:,} training examples. "
            "The rare ones count for little, unless --model.class_weights is balanced."
        )
    classes = Classes(labels, counts["train"], len(corpus.splits["train"]), multilabel)
    return classes, {"labels": labels, "label_counts": counts, "multilabel": multilabel}
