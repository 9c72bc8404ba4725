"""From cells to labels, keeping each as it was written."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from triptych.data.text import Warn, cell_text
from triptych.errors import InputError, listing, require
from triptych.tasks.classification.classes import Label, label_key

MAX_CLASSES = 30_000
_MOST_FRACTIONS = 10
"""Ratings in half stars or tenths are still classes. More fractions than this are a quantity."""
_MOST_RATINGS, _MOST_CODES = 21, 100
_AS_A_NUMBER = "To predict a number, set --data.regression true."
_SPELLED = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(("none", "null", "nan"), math.nan)
_AS_WRITTEN = "To take each value for the name of a class, set --data.literal_labels true."
_NUMBER = re.compile(r"[-+−$€£]*(?:\d+(?:,\d{3})+(?=\.)|\d*)(?:[.,](\d*))?(e[-+]?\d+)? ?[%$€£]?", re.IGNORECASE)


def _is_fraction(key: str) -> bool:
    number = _NUMBER.fullmatch(key)
    return bool(number and ((number[1] or "").strip("0") or "-" in (number[2] or "")))


def _number(text: str, has_decimal_comma: bool) -> float | None:
    """Of a text such as `-3`, `$1,200.50`, `1.200,50 €` or `45%`."""
    bare = re.sub(r"[\s$€£%]", "", text).replace("−", "-")
    group, point = ".," if has_decimal_comma else ",."
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?", bare):
        bare = bare.replace(group, "")
    is_number = re.fullmatch(rf"[-+]?(\d+[{point}]?\d*|[{point}]\d+)(e[-+]?\d+)?", bare, re.IGNORECASE)
    return value if is_number and math.isfinite(value := float(bare.replace(point, "."))) else None


def _has_decimal_comma(texts: Sequence[str], place: str) -> bool:
    with_point, with_comma = ([_number(text, comma) for text in texts] for comma in (False, True))
    if (lead := with_point.count(None) - with_comma.count(None)) or not any("," in text for text in texts):
        return lead > 0
    # Each is a number either way, as 1,200 is. Others without a comma show that it marks the thousands.
    numbers = [text for text, value in zip(texts, with_point, strict=True) if value is not None]
    require(
        not numbers or any("," not in text for text in numbers),
        f"{place}: in {listing(numbers, 2)}, the comma may mark the thousands or the decimals. Save them without it.",
    )
    return False


def _vector(cell: Any, separator: str | None) -> list[float] | None:
    """The numbers of a list, or of a text such as `[1, 0]`, `[1. 0.]`, `True;False` or `1 0`."""
    if isinstance(cell, str):
        inside = re.sub(r"^\w*[\[({]+|[\])}]+$", "", cell.strip())
        cell = re.findall(r"""[^\s,;|'"]+""", inside.replace(separator or " ", " "))
    if not isinstance(cell, list):
        return None
    try:
        return [_SPELLED[text] if (text := str(value).lower()) in _SPELLED else float(text) for value in cell]
    except ValueError:
        return None


def _form(key: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", key).casefold().split())
    return re.sub(r"(?<=\d)[.,]0+$|\.$", "", folded)


class LabelSet:
    """The labels met so far."""

    def __init__(self, separator: str | None) -> None:
        self.separator = separator
        self.multilabel = separator is not None
        self.places: list[Label] = []
        """If cells are vectors of 0 and 1, the class that each place stands for."""
        self.quantity: str | None = None
        """In regression, what the number is called."""
        self.has_decimal_comma = False
        self.written: dict[str, Label] = {}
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

    def look_like_a_quantity(self, cells: Sequence[Any]) -> bool:
        """Whether many have fractions, or all but a few are different and far apart, as prices are."""
        if self.places or self.multilabel or any(isinstance(cell, list | dict) for cell in cells):
            return False
        texts = list(filter(None, map(cell_text, cells)))
        numbers = {text for text in texts if any(_number(text, comma) is not None for comma in (False, True))}
        if len(numbers) <= 4 * len(set(texts) - numbers):
            return False
        whole = [int(text) for text in numbers if re.fullmatch(r"-?[1-9]\d{0,17}", text)]
        is_scattered = len(whole) > max(_MOST_CODES, len(texts) / 2) and max(whole) - min(whole) > 3 * len(whole)
        fractions = sum(any((_number(text, comma) or 0) % 1 for comma in (False, True)) for text in numbers)
        return is_scattered or fractions > _MOST_FRACTIONS

    def read_as_quantity(self, name: str, cells: Sequence[Any], place: str, warn: Warn) -> None:
        self.quantity, texts = self.quantity or name, [cell.strip() for cell in cells if isinstance(cell, str)]
        self.has_decimal_comma = _has_decimal_comma(texts, place)
        dotted = [text for text in texts if "." in text and not self.has_decimal_comma]
        may_be_thousands = all(re.fullmatch(r"\D*[1-9]\d{0,2}\.\d{3}\D*", text) for text in dotted)
        if dotted and may_be_thousands and any("€" in text or re.fullmatch(r"\D*\d{3}\D*", text) for text in texts):
            warn(
                f"{place}: {dotted[0]!r} is read as {self._value(dotted[0])}. If its point marks thousands, remove it."
            )

    def _value(self, cell: Any) -> float | None:
        return _number(cell_text(cell), self.has_decimal_comma and isinstance(cell, str))

    def fault(self, cell: Any) -> str | None:
        """Why a cell is not a number or a label vector like the others."""
        if self.quantity and cell_text(cell) and self._value(cell) is None:
            return f"its target {cell_text(cell)[:30]!r} is not a number"
        if not self.places or not cell_text(cell):
            return None
        vector = _vector(cell, self.separator) or []
        fits = len(vector) == len(self.places) and set(vector) <= {0, 1}
        return None if fits else f"its label is not a vector of {len(self.places)} zeros and ones, as the others are"

    def parse(self, cell: Any, class_names: Sequence[str] | None = None) -> list[Label] | None:
        """A cell's labels, or None if it lacks one that it should have."""
        if self.quantity:
            return None if (value := self._value(cell)) is None else [value]
        if self.places and (vector := _vector(cell, self.separator)):
            marked = [label for label, value in zip(self.places, vector, strict=False) if value == 1]
            self.multilabel |= len(marked) != 1
            return marked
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
        for label in [] if self.quantity else labels:
            if (key := label_key(label)) not in self.written:
                self.written[key] = label
                self._keys_by_form[_form(key)].append(key)
        if len(self.written) > MAX_CLASSES:
            raise InputError(
                f"{place}: this is past the limit of {MAX_CLASSES:,} classes. Is --data.label_column right?"
            )

    def require_classes(self, place: str, warn: Warn) -> None:
        """Refuses real numbers that the first rows did not show. Whole numbers are ratings or codes."""
        fractions = list(filter(_is_fraction, self.written))
        words = sum(not _NUMBER.fullmatch(key) for key in self.written)  # Such as NA.
        if len(fractions) > max(1, 4 * words) and not self.multilabel:
            found = f"{place} holds real numbers ({listing(fractions, 3)})"
            require(
                len(fractions) <= _MOST_FRACTIONS,
                f"{found}, which would be {len(self.written):,} classes. {_AS_A_NUMBER} {_AS_WRITTEN}",
            )
            warn(f"{found}. Each is taken for a class, and their order plays no part. {_AS_A_NUMBER}")
        elif len(self.written) - words > max(_MOST_RATINGS, 4 * words) and not self.multilabel:
            warn(
                f"{place} holds {len(self.written) - words:,} different numbers. Each is taken for a class. "
                f"{_AS_A_NUMBER} If they are codes of classes, set --data.literal_labels true."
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
