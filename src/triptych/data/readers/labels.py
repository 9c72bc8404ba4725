"""From cells to labels, keeping each as it was written."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from triptych.errors import InputError, listing
from triptych.preprocessing.description import Label, label_key
from triptych.preprocessing.text import Warn, cell_text

MAX_CLASSES = 30_000


def _form(key: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", key).casefold().split())
    return re.sub(r"(?<=\d)[.,]0+$|\.$", "", folded)


class LabelSet:
    """The labels met so far."""

    def __init__(self, separator: str | None) -> None:
        self.separator = separator
        self.multilabel = separator is not None
        self.written: dict[str, Label] = {}
        self._keys_by_form: dict[str, list[str]] = defaultdict(list)

    def parse(self, cell: Any, class_names: Sequence[str] | None = None) -> list[Label] | None:
        """A cell's labels, or None if it lacks one that it should have."""
        if isinstance(cell, list):
            self.multilabel = True
        elif self.separator and isinstance(cell, str):
            if listed := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL):  # As pandas writes a list into CSV.
                cell = [piece.strip().strip("'\"") for piece in listed[1].split(self.separator)]
            else:
                cell = cell.split(self.separator)
        values = cell if isinstance(cell, list) else [cell]
        if any(isinstance(value, list | dict | bytes) for value in values):
            return None
        if class_names is not None:
            values = [class_names[v] for v in values if v is not None and 0 <= v < len(class_names)]
        labels = [value if isinstance(value, int | float) else cell_text(value) for value in values if cell_text(value)]
        return labels if labels or self.separator or isinstance(cell, list) else None

    def add(self, labels: list[Label], place: str) -> None:
        for label in labels:
            if (key := label_key(label)) not in self.written:
                self.written[key] = label
                self._keys_by_form[_form(key)].append(key)
        if len(self.written) > MAX_CLASSES:
            raise InputError(
                f"{place}: this is past the limit of {MAX_CLASSES:,} classes. Is --data.label_column right?"
            )

    def as_known(self, label: Label) -> Label:
        """The known label that this one differs from only in case or form, if there is just one."""
        key = label_key(label)
        alike = [] if key in self.written else self._keys_by_form.get(_form(key), [])
        return self.written[alike[0]] if len(alike) == 1 else label

    def in_order(self) -> list[Label]:
        """Numbers by value, then the rest by name, so that the order of the rows does not matter."""

        def order(key: str) -> tuple[bool, float, str]:
            is_number = re.fullmatch(r"-?\d+(\.\d+)?", key)
            return not is_number, float(key) if is_number else 0.0, key

        return [self.written[key] for key in sorted(self.written, key=order)]

    def warn_of_lookalikes(self, warn: Warn) -> None:
        for keys in [keys for keys in self._keys_by_form.values() if len(keys) > 1][:5]:
            warn(f"The labels {listing(keys)} differ only in case or form, and are kept as separate classes.")
        if self.multilabel:
            return
        for separator in ",;|":
            lists = [key for key in self.written if separator in key]
            pieces = Counter(piece.strip(" []'\"") for key in self.written for piece in set(key.split(separator)))
            if lists and max(pieces.values()) > 1:
                warn(
                    f"Labels such as {lists[0]!r} look like lists of tags, and each is taken for one class. "
                    f"For several labels an example, set --data.label_separator '{separator}'."
                )
