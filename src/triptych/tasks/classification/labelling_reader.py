"""Reads inputs that have no labels, and gives each the answer of `data.labelled_by`."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from triptych.data.files.formats import open_lines
from triptych.data.files.kinds import is_table, is_text_file
from triptych.data.files.layout import walk
from triptych.data.files.table import Table
from triptych.data.reader import Example
from triptych.data.sources import Part
from triptych.data.summary import agreement_warning
from triptych.errors import require
from triptych.tasks.classification.labeller import Labeller
from triptych.tasks.classification.reader import ClassificationReader, Options

_LABELLED_AT_ONCE = 256


class LabellingReader(ClassificationReader[Options]):
    """Without `data.labelled_by`, it reads the data's own labels."""

    without_labels = " For a trained classifier to supply the labels, set --data.labelled_by."
    task: ClassVar[str]

    @cached_property
    def labeller(self) -> Labeller | None:
        return Labeller(name, self.task) if (name := self.options.labelled_by) else None

    @property
    def versions(self) -> Sequence[str]:
        return [*super().versions, *([self.labeller.version] if self.labeller else [])]

    def examples(self, split: str) -> Iterator[Example]:
        if not self.labeller:
            yield from super().examples(split)
            return
        for part in self._parts(split):
            if isinstance(part, Path) and part.is_dir():
                yield from self._files_in(part)
            else:
                yield from self._inputs_in(self._table(part, split), split, self.labeller)

    def _files_in(self, folder: Path) -> Iterator[Example]:
        self._require_no_groups()
        for file in filter(self._is_example, walk(folder)):
            yield self._file_example(file, folder, None)

    def _inputs_in(self, table: Table, split: str, labeller: Labeller) -> Iterator[Example]:
        roles = self._roles(inputs := self._input_columns(table))
        labeller.require_inputs(table.name, are_pairs="pair" in roles)
        for row, group in self._rows(table, split, **roles):
            if not self._repeats_header(row, inputs):
                yield Example(row.place, self._row_input(table, [row.cells.get(name) for name in inputs]), None, group)

    def _table(self, part: Part, split: str) -> Table:
        """Without labels, a text file has one input on each line, unless the user names a column of it."""
        may_be_lines = self.labeller and not self._has_named_column
        if may_be_lines and isinstance(part, Path) and is_text_file(part) and not is_table(part):
            return open_lines(self._use(part), self.input_role, self.reading)
        return super()._table(part, split)

    def _to_load(self, split: str) -> Iterator[Example]:
        examples = super()._to_load(split)
        return self._answered(examples, self.labeller) if self.labeller else examples

    def _answered(self, examples: Iterator[Example], labeller: Labeller) -> Iterator[Example]:
        """All of the labeller's classes count, whether or not it picks them."""
        self.report.warn(agreement_warning(labeller.name))
        if not self.is_closed:
            classes = labeller.classes
            self.labels.quantity = classes.keys[0] if classes.scale else None
            self.labels.multilabel = classes.multilabel
            self.labels.add(classes.labels, labeller.name)

        def encode(raw: Any) -> Any:
            require(len(encoded := labeller.encode(self._for_labeller(raw))), f"it has no {self.input_role}")
            return encoded

        pairs = ((example, self._load_or_report(example.place, example.input, encode)) for example in examples)
        usable = (pair for pair in pairs if pair[1] is not None)
        while chunk := list(itertools.islice(usable, _LABELLED_AT_ONCE)):
            for (example, _), labels in zip(chunk, labeller.labels([encoded for _, encoded in chunk]), strict=True):
                yield example._replace(target=labels)

    def _for_labeller(self, raw: Any) -> Any:
        return self._load(raw)

    def _settle_classes(self) -> None:
        if not self.labeller:  # A model's classes are settled already.
            super()._settle_classes()
