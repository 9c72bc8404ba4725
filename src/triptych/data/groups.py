"""Finds the examples that belong together, such as a patient's notes. They share a split, and resample as one."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from triptych.data.files.names import entity_of, is_individual, is_known_entity
from triptych.data.marks import digest, folded
from triptych.data.reader import Example
from triptych.data.splits import find_units

_MISSING_VALUES = {"", "-", "?", "na", "n/a", "nan", "none", "null", "unknown", "anonymous", "[deleted]"}
_FEWEST_GROUPS = 10
"""A column with fewer values names kinds of rows, such as a store or a channel, and not groups."""
_CHOSEN = ""


class _Column:
    def __init__(self) -> None:
        self.rows, self.marks, self.labels = array("q"), array("Q"), array("Q")

    @property
    def distinct(self) -> int:
        return len(np.unique(self.marks))

    @property
    def follows_the_label(self) -> bool:
        """Tells whether each class lies within one group, as when the label is the author's name."""
        classes = len(np.unique(self.labels))
        return 1 < classes == np.unique([self.labels, self.marks], axis=1).shape[1]


class Groups:
    """Collects the groups of a stream of examples. A reader's guesses count only once all the data bears them out."""

    def __init__(self, chosen: str | None = None) -> None:
        """`chosen` is the column that the user has named."""
        self.count, self._chosen = 0, chosen
        self._columns: dict[str, _Column] = defaultdict(_Column)

    def add(self, example: Example, *, has_classes: bool) -> None:
        values = {_CHOSEN: example.group} if isinstance(example.group, str) else example.group
        for name, value in values.items():
            if (text := folded(value)) and (name == _CHOSEN or text not in _MISSING_VALUES):
                column = self._columns[name]
                column.rows.append(self.count)
                column.marks.append(digest(text))
                column.labels.append(digest(repr(example.target)) if has_classes else 0)
        self.count += 1

    def joining(self) -> list[str]:
        """Returns the names of the columns that group examples."""
        return [name or self._chosen or "group" for name in self._columns if self._joins(name)]

    def numbers(self) -> np.ndarray | None:
        """Returns each example's group number, or None if there are no groups."""
        rows, marks = self.marks()
        return find_units(self.count, rows, marks) if self.joining() else None

    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns example numbers, and the hash of a group that each is in. A group hashes alike in any data set."""
        parts = [(np.empty(0, np.int64), np.empty(0, np.uint64)), *self._marks()]
        return np.concatenate([rows for rows, _ in parts]), np.concatenate([marks for _, marks in parts])

    def _marks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for name, column in self._columns.items():
            entity = self._entity(name)
            # A patient with one note here may have more in a later run's data, so known entities are kept even when
            # they group nothing. Other unique ids may be row numbers, which mean nothing there.
            if self._joins(name) or (is_known_entity(entity) and column.distinct == len(column.rows)):
                yield np.array(column.rows), np.array(column.marks) ^ np.uint64(digest(entity))

    def _entity(self, name: str) -> str:
        name = name or self._chosen or ""
        return entity_of(name) or folded(name)

    def _joins(self, name: str) -> bool:
        column = self._columns[name]
        if name == _CHOSEN:
            return True
        fewest = 2 if is_individual(self._entity(name)) else _FEWEST_GROUPS
        return fewest <= column.distinct < len(column.rows) and not column.follows_the_label
