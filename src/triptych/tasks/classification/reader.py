"""What document and image data share: labelled tables, one folder per class, and the summary of the classes."""

import copy
import itertools
import re
import shlex
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from triptych.data.files import columns
from triptych.data.files.formats import has_fasttext_lines, open_table
from triptych.data.files.kinds import is_table, refuse_unsupported
from triptych.data.files.layout import data_entries, dot_folders, folder_split, require_shards, walk, without_companions
from triptych.data.files.names import groups_in_path, is_known_entity
from triptych.data.files.split_column import find_split_column
from triptych.data.files.table import Row, Table, plain
from triptych.data.files.text import cell_text
from triptych.data.options import having_role
from triptych.data.reader import Example
from triptych.data.sources import Part, Source, locate
from triptych.errors import InputError, listing, require
from triptych.tasks.classification.classes import Classes, Label, label_key
from triptych.tasks.classification.config import ClassificationOptions
from triptych.tasks.classification.labels import LabelSet
from triptych.tasks.classification.numbers import decimal_mark, is_number, is_quantity, was_quantity
from triptych.tasks.classification.tables import LabelledTables

_ROWS_THAT_SHOW_LABELS, _FEW_CLASSES = 1000, 10
_ANNOTATION_FOLDERS = {"annotations", "labels", "masks", "segmentations"}
_CLASS_IN_NAME = re.compile(r"(.*?[^\W\d_])[\s._(-]*\d+\)?|(\d{1,3})[_.-]\d+")
_NO_CLASS = re.compile(r"im(a?ge?)?|dsc\w?|pxl|photo|pic(ture)?|screenshot|frame|file|doc|train|test", re.IGNORECASE)


Options = TypeVar("Options", bound=ClassificationOptions)


class ClassificationReader(LabelledTables[Options]):
    files_read = "A folder's table is read with the files that it names or, without one, the examples in class folders."

    def __init__(self, options: Options, known: Classes | None = None) -> None:
        super().__init__(options, known)
        self.labels = LabelSet(options.label_separator)
        self._excluded = {name.strip() for name in columns.column_names(options.exclude_classes)}
        self._excluded_found: set[str] = set()
        self.labels.decimal = options.decimal or (known.decimal if known else None)
        if known:
            self.labels.unit = known.unit
            self.labels.quantity = known.keys[0] if known.scale else None
            self.labels.add(known.labels, "")
            self.labels.multilabel |= known.multilabel

    @property
    def has_classes(self) -> bool:  # type: ignore[override]
        return not self.labels.quantity

    @cached_property
    def source(self) -> Source:
        return locate(self.options, self.reading, self.known.keys if self.known else ())

    @abstractmethod
    def _row_input(self, table: Table, values: list[Any]) -> Any:
        """Builds an example's input from the cells of its input columns."""

    @abstractmethod
    def _is_example(self, file: Path) -> bool: ...

    @abstractmethod
    def _load(self, raw: Any) -> Any:
        """Loads what `_row_input` gave, or a class folder's file. If it is unusable, an InputError says why."""

    def read(self, split: str) -> Iterator[Example]:
        is_training = not self.is_closed and split == "train"
        for place, raw, written, group, _ in self._to_load(split):
            adds_no_class = self.has_classes and not is_training
            labels = list(map(self.labels.as_known, written)) if written and adds_no_class else written
            keys = list(dict.fromkeys(map(label_key, labels or [])))
            unseen = [key for key in keys if key not in self.labels.written]
            if labels is None:
                self.report.bad(place, "it has no label")
            elif unseen and adds_no_class:
                self.report.bad(
                    place, f"the label {unseen[0]!r} is not among training's {listing(self.labels.written, 6)}"
                )
            elif (loaded := self._load_or_report(place, raw, self._load)) is not None:
                self.labels.add(labels, place)
                yield Example(place, loaded, keys, group)
        if is_training:
            self._settle_classes()

    def examples(self, split: str) -> Iterator[Example]:
        """Yields examples whose input is not loaded yet, and whose target is a list of labels or None."""
        for part in self._parts(split):
            if isinstance(part, Path) and part.is_dir():
                yield from self._from_class_folders(part, split)
            else:
                yield from self._from_table(*self._labelled(part, split), split)

    def _to_load(self, split: str) -> Iterator[Example]:
        return self._drawn(split, type(self).examples)

    def _lookahead(self) -> Self:
        reader = super()._lookahead()
        reader.labels = copy.deepcopy(self.labels)
        return reader

    def _is_excluded(self, label: Label) -> bool:
        if found := label_key(label) in self._excluded:
            self._excluded_found.add(label_key(label))
        return found

    def _settle_classes(self) -> None:
        """Completes and checks the list of classes, once the training split has been read."""
        self.labels.add([label for label in self.labels.places if not self._is_excluded(label)], self.options.path)
        chosen = self.options.exclude_classes or []
        if isinstance(chosen, str):
            chosen = [chosen] if chosen in self._excluded_found else chosen.split(",")
        unknown = [name for name in chosen if name.strip() not in self._excluded_found]
        require(
            not unknown,
            f"data.exclude_classes names {listing(unknown)}, and the classes are {listing(self.labels.written)}.",
        )
        if not self.options.literal_labels:
            self.labels.require_classes(self.options.path, self.reading.unsettled)

    def _parts(self, split: str) -> list[Part]:
        """Returns the split's tables if it has any, else its folders of classes."""
        parts = list[Part]()
        for part in self.source.parts[split]:
            content = data_entries(part) if isinstance(part, Path) and part.is_dir() else []
            tables = [entry for entry in content if is_table(entry)]
            tables = tables or [
                file for file in content if len(content) == 1 and has_fasttext_lines(file, self.reading)
            ]
            if tables and self._may_be_classes([entry for entry in content if entry.is_dir()]):
                tables = [table for table in tables if self._names_its_columns(table, split)]
            parts += tables or [part]
        if paths := without_companions([part for part in parts if isinstance(part, Path)]):
            require_shards(paths)
        return [part for part in parts if isinstance(part, Table) or part in paths]

    def _may_be_classes(self, folders: list[Path]) -> bool:
        """Tells whether these folders could be classes. Splits cannot, nor can `images_part_1` and `images_part_2`."""
        own = [folder for folder in folders if not folder_split(folder)[0] and any(map(self._is_example, walk(folder)))]
        stems = {re.sub(r"\d+", "", folder.name.lower()) for folder in own}
        return len(own) > 1 and (len(stems) > 1 or not re.search("part|batch|ima?g", stems.pop()))

    @property
    def _has_named_column(self) -> bool:
        return any(getattr(self.options, name) is not None for name in having_role(self.options, "column"))

    def _names_its_columns(self, file: Path, split: str) -> bool:
        """Tells whether a table's labels need no guess. Only then is it read in place of class folders beside it."""
        if self._has_named_column:
            return True
        reader = self._lookahead()
        try:
            table = reader._open(file, self.header_hint, split)
            if reader._named_labels(table):
                return bool(reader._input_columns(table))
        except InputError:
            return False
        if split == "train" and self._is_preparing and not self.reading.is_former:
            self._require_nothing_to_follow(open_table(file, self.header_hint, reader.reading))
        return False

    def _require_nothing_to_follow(self, table: Table) -> None:
        """A table beside class folders may hold the splits or the patients, which the folders do not show."""
        marks = None if self.options.split_column is False else find_split_column(table, "", table.columns)
        found = {"split": list(marks.names) if marks else []}
        found["group"] = list(filter(is_known_entity, table.columns)) if self.options.group_column is None else []
        for role, names in found.items():
            require(
                not names,
                f"{table.name} has the {role} column {listing(names)}, and no labels. To follow it, add a column named "
                f"label. To read the class folders alone, set --data.{role}_column false.",
            )

    def _from_table(self, table: Table, inputs: list[str], names: list[str], split: str) -> Iterator[Example]:
        class_names = table.class_names.get(names[0]) if len(names) == 1 else None
        if split == "test" and not self.is_closed:
            cells = (row.cells.get(name) for row in table.rows() for name in names)
            # Public test sets hide their labels behind -1.
            hidden = [] if self.labels.quantity or "-1" in self.labels.written else [[-1], ["-1"]]
            if all(LabelSet(None).parse(cell, class_names) in (None, [], *hidden) for cell in cells):
                self.report.found(f"no labels in {Path(table.name).name}")
                if Path(table.name) in self.source.files():
                    self.report.passed_over.add(table.name)
                return
        if names[1:]:
            require(not self.options.regression, "data.regression predicts one number: give one --data.label_column.")
            self.labels.places = list(names)
            self.report.found("a column for each label")
        else:
            self._detect_labels(table, names[0], class_names, split)
        for row, group in self._rows(table, split, **self._roles(inputs), label=names):
            if self._repeats_header(row, [*inputs, *names]):
                self.report.found("a repeated header")
                continue
            raw = self._row_input(table, [row.cells.get(name) for name in inputs])
            cell = [row.cells.get(name) for name in names] if names[1:] else row.cells.get(names[0])
            if not self.has_classes and self._is_excluded(cell_text(cell)):
                continue
            if fault := self.labels.fault(cell):
                self.report.bad(row.place, fault)
                continue
            labels = self.labels.parse(cell, class_names)
            kept = labels and [label for label in labels if not self._is_excluded(label)]
            if kept or not labels:
                yield Example(row.place, raw, kept, group)

    def _roles(self, inputs: list[str]) -> dict[str, list[str]]:
        return {self.input_role: inputs}

    def _detect_labels(self, table: Table, name: str, class_names: list[str] | None, split: str) -> None:
        """Finds out whether the label column holds vectors, a number to predict, or plain classes."""
        labels, options, place = self.labels, self.options, f"{table.name}: the column {name!r}"
        if labels.places or not (
            labels.quantity or ((split == "train" or self.is_closed) and not options.literal_labels)
        ):
            return

        def cells() -> Iterator[Any]:
            return (row.cells.get(name) for row in table.rows())

        first = list(itertools.islice(cells(), _ROWS_THAT_SHOW_LABELS))
        if not (labels.quantity or options.regression):
            labels.detect_vectors(first, class_names, place)
        is_open = class_names is None and options.regression is None and not (self.is_closed or labels.written)
        is_single = not (labels.places or labels.multilabel or any(isinstance(cell, list | dict) for cell in first))
        if is_open and is_single and not labels.quantity and any(re.search(r"\d", cell_text(cell)) for cell in first):
            counts = Counter(text for text in map(cell_text, cells()) if text and text not in self._excluded)
            found = was_quantity(first) if self.reading.is_former else is_quantity(counts, name)
            require(
                found is not None,
                f"{place} holds {len(counts):,} different values ({listing(counts, 3)}). For a number to predict, set "
                "--data.regression true, and for classes, false.",
            )
            labels.quantity = name if found else None
            if not found and len(counts) > _FEW_CLASSES and all(map(is_number, counts)):
                self.report.found("numbers as the names of classes (see --data.regression)")
        elif options.regression:
            labels.quantity = labels.quantity or name
        if labels.quantity and self.reading.is_former:  # Format 2 chose a decimal mark for each table.
            labels.decimal = options.decimal or decimal_mark([cell for cell in first if isinstance(cell, str)])
        elif labels.quantity:
            kept = (
                cell for cell in cells() if not isinstance(cell, list | dict) and cell_text(cell) not in self._excluded
            )
            labels.settle_notation(dict.fromkeys(kept), table.delimiter, place)

    @staticmethod
    def _repeats_header(row: Row, names: list[str]) -> bool:
        return all(isinstance(cell := row.cells.get(name), str) and cell.strip() == name for name in names)

    def _from_class_folders(self, folder: Path, split: str) -> Iterator[Example]:
        self._require_no_groups()
        classes = [entry for entry in data_entries(folder) if entry.is_dir()] + self._dot_classes(folder)
        if self.options.regression and not self.is_closed:
            self.labels.quantity = "value"
        if not classes and (named := self._classes_in_names(folder, split)):
            self.report.found("classes in the files' names")
            for file, name in named.items():
                if not self._is_excluded(name):
                    yield Example(str(file), self._use(file), self.labels.parse(name))
            return
        if not classes and split == "test" and not self.is_closed:
            self.report.found(f"no labels in {folder.name}")
            self._pass_over([folder])
            return
        if not any(self._is_example(file) for class_folder in classes for file in walk(class_folder)):
            refuse_unsupported(walk(folder))
        is_unlabelled = not classes and any(map(self._is_example, data_entries(folder)))
        why = ""
        if is_unlabelled:
            why = " Nor do its files' names show a class, as cat.1.jpg would. If one is a table, give its own path."
            why += self.without_labels
        require(
            classes,
            f"{folder} holds neither a table (CSV, TSV, JSON Lines, Parquet, xlsx) nor a folder per class.{why}",
        )
        self.report.found("a folder for each class")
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
                self.report.found(f"nothing in {class_folder.name!r}")
            elif not any(map(self._is_example, files)):
                self.reading.unsettled(
                    f"{class_folder} holds no {self.input_role} files, only such as {files[0].name!r}. If it is no "
                    f"class, set --data.exclude_classes {shlex.quote(class_folder.name)}."
                )
            for file in filter(self._is_example, files):
                yield self._file_example(file, class_folder, self.labels.parse(class_folder.name))

    def _file_example(self, file: Path, folder: Path, labels: list[Label] | None) -> Example:
        """Its path below `folder` may name its groups."""
        groups = {} if self.options.group_column is False else groups_in_path(file.relative_to(folder))
        return Example(str(file), self._use(file), labels, groups)

    def _dot_classes(self, folder: Path) -> list[Path]:
        """Finds hidden class folders, such as `.NET`. One in lower case may be a program's, so the user must decide."""
        hidden = [] if self.reading.is_former else dot_folders(folder)
        found = [own for own in hidden if any(map(self._is_example, walk(own)))]
        for own in found:
            is_settled = self.options.literal_labels or own.name in self._excluded or own.name in self.labels.written
            require(
                is_settled or not re.fullmatch(r"\.[a-z][^A-Z]*", own.name),
                f"{own} is hidden, and holds examples. If it is a class, set --data.literal_labels true, and otherwise "
                f"--data.exclude_classes {shlex.quote(own.name)}.",
            )
        return found

    def _classes_in_names(self, folder: Path, split: str) -> dict[Path, str]:
        """Reads classes from names such as `cat.0.jpg` and `great_dane_12.jpg`, if every example is named so."""
        files = [file for file in data_entries(folder) if self._is_example(file)]
        matches = [_CLASS_IN_NAME.fullmatch(file.stem) for file in files]
        names = [match[1] or match[2] for match in matches if match]
        if len(names) < len(files) or any(map(_NO_CLASS.fullmatch, names)):
            return {}
        if self.is_closed or split != "train":
            fits = any(name in self.labels.written for name in names)
        else:
            fits = 1 < len(set(names)) <= len(names) / 2
        return dict(zip(files, names, strict=True)) if fits else {}

    def _check_class_folders(self, folder: Path, classes: list[Path]) -> None:
        """Splits that were not recognised must not pass for classes."""
        if self.options.literal_labels:
            return
        inner = {path: {entry.name for entry in data_entries(path) if entry.is_dir()} for path in classes}
        named = {path: name[0] for path in classes if (name := folder_split(path))[0] and not name[1]}
        shared = sorted(set.intersection(*inner.values())) if len(classes) > 1 else []
        names, literal = {plain(path.name): path for path in classes}, "--data.literal_labels true"
        if (pictures := names.get("images")) and names.keys() & _ANNOTATION_FOLDERS:
            raise InputError(
                f"{folder}: {listing(path.name for path in classes)} do not look like classes. Give {pictures} as "
                f"--data.path or, if they are classes, set {literal}."
            )
        if annotations := [own / name for own in classes for name in inner[own] if plain(name) in _ANNOTATION_FOLDERS]:
            path = annotations[0]
            self.reading.unsettled(f"{path} may hold no examples of its class. Move it away, or set {literal}.")
        how = "Splits are folders named train, validation and test, each with a folder per class."
        splits = [path for path in named if any(inner[path] & inner[own] for own in classes if own != path)]
        if splits or len(shared) > 1 or len(set(named.values())) > 1:
            doubtful = listing((path.name for path in splits or named or classes), 3)
            self.reading.unsettled(
                f"{folder}: {doubtful} could be splits or classes. {how} For classes, set {literal}."
            )

    def _load_or_report(self, place: str, raw: Any, load: Callable[[Any], Any]) -> Any:
        try:
            return load(raw)
        except InputError as error:
            self.report.bad(place, str(error).removeprefix(place).lstrip(", ").removesuffix("."))
            return None
