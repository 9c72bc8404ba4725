"""Finds the examples that belong together, such as a patient's notes. They share a split, and resample as one."""

from array import array
from functools import cached_property

import numpy as np

from triptych.data.digests import digest, folded
from triptych.data.files.names import entity_of, fewest_groups, is_individual, is_known_entity
from triptych.data.reader import Example, SharedText
from triptych.data.splits import find_units

_MISSING_VALUES = {"", "-", "?", "na", "n/a", "nan", "none", "null", "unknown", "anonymous", "[deleted]"}
_FEWEST_UNNAMED_GROUPS = 20


class _Column:
    def __init__(self, name: str, *, is_chosen: bool) -> None:
        self.name, self.is_chosen = name, is_chosen
        self.rows, self.values, self.targets = array("q"), array("Q"), array("Q")

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.values))

    @property
    def marks(self) -> np.ndarray:
        """`patient_id` and `Patient` give a patient the same mark, in any data set."""
        return np.array(self.values) ^ np.uint64(digest(entity_of(self.name) or folded(self.name)))

    def forms_groups(self, *, has_classes: bool) -> bool:
        if self.is_chosen or self.distinct == len(self.rows):
            return self.is_chosen
        targets, pairs = len(np.unique(self.targets)), np.unique([self.targets, self.values], axis=1).shape[1]
        if has_classes and 1 < targets == pairs:  # Each class lies in one group, as when the label is the author.
            return False
        if entity_of(self.name) or isinstance(self.name, SharedText):
            return self.distinct >= fewest_groups(self.name)
        # Whatever its name, a column whose many values recur, each with one answer, would give that answer away.
        is_many = _FEWEST_UNNAMED_GROUPS <= self.distinct <= len(self.rows) / 2
        return is_many and pairs == self.distinct and targets > 1 and (not has_classes or pairs >= 3 * targets)


class Groups:
    """Collects the groups of a stream of examples. A reader's guesses count only once all the data bears them out."""

    def __init__(self, chosen: str | None = None) -> None:
        """`chosen` is the column that the user has named."""
        self.count, self._chosen, self._has_classes = 0, chosen or "group", False
        self._columns: dict[str, _Column] = {}
        self._joining: list[_Column] = []

    def add(self, example: Example, *, has_classes: bool) -> None:
        is_chosen, self._has_classes = isinstance(example.group, str), has_classes
        values = {self._chosen: example.group} if isinstance(example.group, str) else example.group
        target = digest(repr(example.target)) if any(values.values()) else 0
        for name, value in values.items():
            if (text := folded(value)) and (is_chosen or text not in _MISSING_VALUES):
                if name not in self._columns:
                    self._columns[name] = _Column(name, is_chosen=is_chosen)
                column = self._columns[name]
                column.rows.append(self.count)
                column.values.append(digest(text))
                column.targets.append(target)
        self.count += 1

    def settle(self, copies: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        """Decides, after the last example, which columns form groups. `copies` holds example numbers and their marks.

        Columns can link most examples into one group. A shared text then gives way, and so does all but a patient.
        """
        found = [column for column in self._columns.values() if column.forms_groups(has_classes=self._has_classes)]
        ids = [column for column in found if not isinstance(column.name, SharedText)]
        individuals = [column for column in ids if is_individual(column.name)]
        for columns in (found, ids, individuals or ids):
            self._joining, (rows, marks) = columns, _marks_of(columns)
            if copies:
                rows, marks = np.concatenate([rows, copies[0]]), np.concatenate([marks, copies[1]])
            if not found or 2 * np.bincount(find_units(self.count, rows, marks)).max() <= self.count:
                return

    def joining(self) -> list[str]:
        """Returns the names of the columns that group examples."""
        return [str(column.name) for column in self._joining]

    def numbers(self) -> np.ndarray | None:
        """Returns each example's group number, or None if there are no groups."""
        return find_units(self.count, *_marks_of(self._joining)) if self._joining else None

    @cached_property
    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns example numbers, and the mark of a group that each is in. Call it only after `settle`."""
        # A patient with one note here may have more in a later run's data, so known entities are kept even when
        # they group nothing. Other unique ids may be row numbers, which mean nothing there.
        columns = self._columns.values()
        single = [own for own in columns if is_known_entity(own.name) and own.distinct == len(own.rows)]
        return _marks_of([*self._joining, *single])


def _marks_of(columns: list[_Column]) -> tuple[np.ndarray, np.ndarray]:
    rows = np.concatenate([np.empty(0, np.int64), *(column.rows for column in columns)])
    return rows, np.concatenate([np.empty(0, np.uint64), *(column.marks for column in columns)])
