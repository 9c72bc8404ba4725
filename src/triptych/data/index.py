"""Collects the few numbers that splitting needs for each example, while the examples are written."""

from array import array
from functools import cached_property

import numpy as np
from scipy import sparse

from triptych.data.digests import digest
from triptych.data.files.layout import SPLITS
from triptych.data.groups import Groups
from triptych.data.marks import Marker
from triptych.data.reader import Example

_EXAMPLES_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 20


class Index:
    def __init__(self, marker: Marker, groups: Groups, *, has_labels: bool) -> None:
        self.marker, self.groups, self.has_labels = marker, groups, has_labels
        self.split, self.input, self.content = array("b"), array("Q"), array("Q")
        self.chosen_group = array("Q")
        """Holds the hash of each example's value in data.group_column, or 0 if it has none."""
        self._label_ids, self._label_ends = array("i"), array("q", [0])
        self._classes: dict[str, int] = {}
        self._marks, self._mark_counts = array("Q"), array("q")
        self._unmarked: list[Example] = []
        self._characters = 0

    def add(self, split: str, example: Example, input_digest: int) -> None:
        self.split.append(SPLITS.index(split))
        self.input.append(input_digest)
        self.content.append(digest(f"{input_digest}{example.target!r}{list(example.other_references) or ''}"))
        self.chosen_group.append(digest(example.group) if example.group and isinstance(example.group, str) else 0)
        self.groups.add(example, has_classes=self.has_labels)
        # Examples whose target is a text, or that have no label, form a stratum of their own.
        keys = (example.target if self.has_labels else []) or [""]
        self._label_ids.extend(self._classes.setdefault(key, len(self._classes)) for key in keys)
        self._label_ends.append(len(self._label_ids))
        self._unmarked.append(example)
        self._characters += len(example.input) if isinstance(example.input, str) else 0
        if len(self._unmarked) >= _EXAMPLES_AT_ONCE or self._characters >= _CHARACTERS_AT_ONCE:
            self._mark()

    def labels(self) -> tuple[sparse.csr_array, list[str]]:
        """Returns an (examples, classes) matrix, and the classes' keys in sorted order."""
        matrix = sparse.csr_array((np.ones(len(self._label_ids), dtype=np.int32), self._label_ids, self._label_ends))
        keys = sorted(self._classes)
        return matrix[:, [self._classes[key] for key in keys]], keys

    @cached_property
    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns example numbers in order, and a hash for each entry. Call it only once all examples are added."""
        self._mark()
        return np.repeat(np.arange(len(self.split)), self._mark_counts), np.array(self._marks)

    @property
    def keys(self) -> np.ndarray:
        """Returns each example's first hash."""
        rows, marks = self.marks
        return marks[rows.searchsorted(np.arange(len(self.split)))]

    def _mark(self) -> None:
        for marks in self.marker(self._unmarked):
            self._marks.extend(marks)
            self._mark_counts.append(len(marks))
        self._unmarked, self._characters = [], 0
