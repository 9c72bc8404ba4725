"""From cells to labels, keeping each as it was written."""

import math
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from triptych.data.files.text import Warn, cell_text
from triptych.errors import InputError, listing
from triptych.tasks.classification.classes import Label, label_key
from triptych.tasks.classification.numbers import decimal_mark, is_number, number, plainly_has_points, unit_of

MAX_CLASSES = 30_000
_RARE = 8
_SPELLED = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(("none", "null", "nan"), math.nan)
_AS_WRITTEN = "To take each value for the name of a class, set --data.literal_labels true."
_NO_LABEL = re.compile(r"unsup(ervised)?|unlabell?ed|-+|\?+|nan|null|n/a|\\N|\.|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)


def _vector(cell: Any, separator: str | None) -> list[float] | None:
    """Reads the numbers of a list, or of a text such as `[1, 0]`, `[1. 0.]`, `True;False` or `1 0`."""
    if isinstance(cell, str):
        inside = re.sub(r"^\w*[\[({]+|[\])}]+$", "", cell.strip())
        cell = re.findall(r"""[^\s,;|'"]+""", inside.replace(separator or " ", " "))
    if not isinstance(cell, list):
        return None
    try:
        return [_SPELLED[text] if (text := str(value).lower()) in _SPELLED else float(text) for value in cell]
    except ValueError:
        return None


def _normalised(key: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", key).casefold().split())
    return re.sub(r"(?<=\d)[.,]0+$|\.$", "", folded)


class LabelSet:
    """Parses the cells of a label column, and collects the labels that it has met so far."""

    def __init__(self, separator: str | None) -> None:
        self.separator = separator
        self.multilabel = separator is not None
        self.places: list[Label] = []
        """If cells are vectors of 0 and 1, this holds the class that each position stands for."""
        self.quantity: str | None = None
        """In regression, this is the name of the number to predict."""
        self.decimal: str | None = None
        self.unit: str | None = None
        """`decimal` and `unit` say how the numbers are written, once a table has shown that."""
        self.written: dict[str, Label] = {}
        self._counts = Counter[str]()
        self._keys_by_form: dict[str, list[str]] = defaultdict(list)

    def detect_vectors(self, cells: Iterable[Any], class_names: Sequence[str] | None, place: str) -> None:
        """Tells vectors such as [0, 1, 0] from lists of class numbers, which vary in length and repeat no number."""
        vectors = [_vector(cell, self.separator) or [] for cell in cells if cell_text(cell)]
        widths = Counter(map(len, vectors))
        width = max(widths, key=widths.__getitem__, default=0)
        repeating = sum(len(vector) == width > max(2, len(set(vector))) for vector in vectors)
        shares = sum(len(vector) == width and not any(abs(value) > 1 for value in vector) for vector in vectors)
        if width < 2 or not (shares > 0.9 * len(vectors) or repeating > 0.5 * len(vectors)):
            return
        odd = [vector for vector in vectors if not set(vector) <= {0, 1}]
        if 2 * len(odd) > len(vectors):
            raise InputError(
                f"{place} holds vectors such as {odd[0][:6]}, and a label vector may hold only 0 and 1. {_AS_WRITTEN}"
            )
        self.places = list(class_names if class_names and len(class_names) == width else range(width))

    def settle_notation(self, cells: Collection[Any], delimiter: str | None, place: str) -> None:
        """Takes the decimal mark and the unit from the first table that shows them. Only cells of text have a mark."""
        texts = [cell.strip() for cell in cells if isinstance(cell, str) and is_number(cell)]
        self.decimal = self.decimal or decimal_mark(texts)
        if not self.decimal and (marked := [text for text in texts if number(text, "point") != number(text, "comma")]):
            if not plainly_has_points(texts, delimiter):
                raise InputError(
                    f"{place}: in {listing(marked, 2)}, the mark may be for the thousands or the decimals. Name the "
                    "decimal mark, with --data.decimal point or --data.decimal comma."
                )
            self.decimal = "point"
        # An amount may lack its currency, but 45% beside 0.45 or 45 could be on either scale.
        units = {unit_of(text): text for text in map(cell_text, cells) if is_number(text) and text.strip("0.,%")}
        if self.unit is not None:
            units.setdefault(self.unit, f"training's numbers{self.unit and ' in '}{self.unit}")
        if len(units) > (1 if "%" in units or "" not in units else 2):
            raise InputError(f"{place}: {listing(units.values())} may be on different scales. Write all in one unit.")
        self.unit = max(units, default=None)

    def _value(self, cell: Any) -> float | None:
        return number(cell_text(cell), self.decimal if isinstance(cell, str) else "point")

    def fault(self, cell: Any) -> str | None:
        """Says why a cell is not a number or a label vector like the others."""
        if self.quantity and (text := cell_text(cell)) and self._value(cell) is None:
            mark = f" with a decimal {self.decimal}, as the others are (see --data.decimal)" if is_number(text) else ""
            return f"its target {text[:30]!r} is not a number{mark}"
        if not self.places or not cell_text(cell):
            return None
        vector = _vector(cell, self.separator) or []
        fits = len(vector) == len(self.places) and set(vector) <= {0, 1}
        return None if fits else f"its label is not a vector of {len(self.places)} zeros and ones, as the others are"

    def parse(self, cell: Any, class_names: Sequence[str] | None = None) -> list[Label] | None:
        """Returns a cell's labels, or None if it lacks a label that it should have."""
        if self.quantity:
            return None if (value := self._value(cell)) is None else [value]
        if self.places and (vector := _vector(cell, self.separator)):
            marked = [label for label, value in zip(self.places, vector, strict=False) if value == 1]
            self.multilabel |= len(marked) != 1
            return marked
        if isinstance(cell, list):
            self.multilabel = True
        elif self.separator and isinstance(cell, str):
            if listed := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL):  # pandas writes a list into CSV like this.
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
        if self.quantity:
            return
        for label in labels:
            self._counts[key := label_key(label)] += 1
            if key not in self.written:
                self.written[key] = label
                self._keys_by_form[_normalised(key)].append(key)
        if len(self.written) > MAX_CLASSES:
            raise InputError(
                f"{place}: this is past the limit of {MAX_CLASSES:,} classes. Is --data.label_column right?"
            )

    def as_known(self, label: Label) -> Label:
        """Returns the known label that this one differs from only in case or form, if there is just one."""
        key = label_key(label)
        alike = [] if key in self.written else self._keys_by_form.get(_normalised(key), [])
        return self.written[alike[0]] if len(alike) == 1 else label

    def in_order(self) -> list[Label]:
        """Sorts numbers by value and then the rest by name, so that the order of the rows does not matter."""

        def order(key: str) -> tuple[bool, float, str]:
            is_number = re.fullmatch(r"-?\d+(\.\d+)?", key)
            return not is_number, float(key) if is_number else 0.0, key

        return [self.written[key] for key in sorted(self.written, key=order)]

    def require_classes(self, place: str, unsettled: Warn) -> None:
        """Stops at labels that are probably not the classes that they would become."""
        if marks := self._marks_of_no_label():
            flag = f"--data.exclude_classes={shlex.quote(','.join(marks))}"
            unsettled(f"{place}: {listing(marks)} may mean no label. To leave those out, set {flag}. {_AS_WRITTEN}")
        if keys := next((alike for alike in self._keys_by_form.values() if len(alike) > 1), None):
            unsettled(
                f"{place}: the labels {listing(keys)} differ only in case or form. Spell them alike. {_AS_WRITTEN}"
            )
        if self.multilabel:
            return
        for separator in ",;|":
            lists = [key for key in self.written if separator in key and not is_number(key)]
            pieces = Counter(piece.strip(" []'\"") for key in self.written for piece in set(key.split(separator)))
            if lists and max(pieces.values()) > 1:
                unsettled(
                    f"{place}: labels such as {lists[0]!r} look like lists of tags. For several labels an example, "
                    f"set --data.label_separator '{separator}'. {_AS_WRITTEN}"
                )

    def _marks_of_no_label(self) -> list[str]:
        """Finds labels that may mean "no label": `unsup`, or a -1 beside 0, 1 and 2 that is rare or has no opposite."""
        whole = {int(form): keys[0] for form, keys in self._keys_by_form.items() if re.fullmatch(r"-?\d{1,9}", form)}
        negative, ordered = [value for value in whole if value < 0], sorted(whole)
        marks = [key for key in self.written if _NO_LABEL.fullmatch(key) and not (key == "-" and "+" in self.written)]
        if "NA" in self.written and len(whole) == len(self.written) - 1 > 1:  # Among names, it may be North America.
            marks.append("NA")
        if len(negative) == 1 and len(self.written) > 2:
            (_, next_fewest), (rarest, fewest) = self._counts.most_common()[-2:]
            if ordered[-1] != -negative[0] or (rarest == whole[negative[0]] and _RARE * fewest < next_fewest):
                marks.append(whole[negative[0]])
        if len(whole) > 2 and ordered[-1] in (99, 255, 999, 9999) and ordered[-2] <= len(whole):
            marks.append(whole[ordered[-1]])
        return marks
