"""Labels that are numbers: how they are written, and whether they are a quantity or the names of classes."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from triptych.data.files.text import cell_text

_MOST_FRACTIONS, _MOST_RATINGS, _MOST_CODES = 10, 21, 100
_WITH_A_UNIT = re.compile(r"[^\d]{0,4}\d[\d.,'’\s]*[^\d]{0,8}")
_NAMES_A_CLASS = re.compile(r"code|class|categor|(?<![a-z])id\b")
_NAMES_A_QUANTITY = re.compile(r"price|cost|amount|salary|score|similarity|weight|duration|(?<![a-z])(age|count)\b")


def number(text: str, decimal: str | None) -> float | None:
    """Reads `-3`, `$1,200.50`, `1.200,50 €` or `45%`."""
    bare = re.sub(r"[\s$€£%]", "", text).replace("−", "-")
    group, point = ".," if decimal == "comma" else ",."
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?", bare):
        bare = bare.replace(group, "")
    is_number = re.fullmatch(rf"[-+]?(\d+[{point}]?\d*|[{point}]\d+)(e[-+]?\d+)?", bare, re.IGNORECASE)
    return value if is_number and math.isfinite(value := float(bare.replace(point, "."))) else None


def is_number(text: str) -> bool:
    return number(text, "point") is not None or number(text, "comma") is not None


def unit_of(text: str) -> str:
    return "".join(re.findall("[$€£%]", text)[:1])


def decimal_mark(texts: Collection[str]) -> str | None:
    """Returns the mark with which more of the texts are numbers."""
    lead = sum((number(text, "point") is None) - (number(text, "comma") is None) for text in texts)
    return "comma" if lead > 0 else "point" if lead < 0 else None


def plainly_has_points(texts: Collection[str], delimiter: str | None) -> bool:
    """Tells whether numbers that fit either mark surely use a decimal point, as `$1,200` or a CSV's `3.142` do."""
    if all(re.fullmatch(r"-?[$£][\d,]+", text) for text in texts):
        return True
    is_bare = all(re.fullmatch(r"-?\d+\.\d{3}", text) for text in texts)
    return delimiter == "," and is_bare and not all(text.endswith("0") for text in texts)


def is_quantity(counts: Counter[str], column: str) -> bool | None:
    """Tells whether a column holds a number to predict, and not classes. It returns None if it could be either."""
    numbers = list(filter(is_number, counts))
    are_different = 2 * len(counts) > counts.total()
    if len(numbers) <= 4 * (len(counts) - len(numbers)):
        are_measures = len(counts) > _MOST_RATINGS and all(map(_WITH_A_UNIT.fullmatch, counts))
        return None if are_different and are_measures else False
    decimal = decimal_mark(numbers)
    values = sorted({value for text in numbers if (value := number(text, decimal)) is not None})
    fractions = sum(value % 1 != 0 for value in values)
    if fractions < 2 and len(values) <= _MOST_RATINGS:
        return False
    step = min(after - before for before, after in itertools.pairwise(values))
    places = round((values[-1] - values[0]) / step) + 1
    is_sparse = places > 3 * len(values)
    marked = sum(number(text, "point") != number(text, "comma") for text in numbers)
    is_many = max(fractions, marked) > _MOST_FRACTIONS or (len(values) > _MOST_RATINGS and is_sparse)
    if any(map(unit_of, numbers)) or _NAMES_A_QUANTITY.search(column.lower()):
        return is_many or None
    is_numbering = not fractions and not is_sparse and values[0] in (-1, 0, 1)
    is_named = _NAMES_A_CLASS.search(column.lower()) or any(re.match(r"0\d", text) for text in numbers)
    if is_numbering or (is_named and not are_different):
        return False
    # Ratings fill a scale of small numbers. Large ones that fill a scale and recur may be codes.
    fills_a_scale = places <= len(values) + fractions // 20 and not (fractions and values[0] > _MOST_CODES)
    if is_many and not is_named and (are_different or fills_a_scale):
        return True
    # Class codes are scattered and repeat. Shares and ratings are small, and listed prices end in the same cents.
    are_scattered = (
        is_sparse and values[-1] > 10 and (not fractions or len({round(value % 1, 6) for value in values}) > 2)
    )
    return False if are_scattered and 10 * sum(counts[text] == 1 for text in numbers) <= len(numbers) else None


def was_quantity(cells: Sequence[Any]) -> bool:
    """Guesses whether a column holds a number to predict as a run of format 2 did, from the first 1,000 cells."""
    texts = list(filter(None, map(cell_text, cells)))
    numbers = set(filter(is_number, texts))
    if len(numbers) <= 4 * len(set(texts) - numbers):
        return False
    whole = [int(text) for text in numbers if re.fullmatch(r"-?[1-9]\d{0,17}", text)]
    is_scattered = len(whole) > max(_MOST_CODES, len(texts) / 2) and max(whole) - min(whole) > 3 * len(whole)
    fractions = sum(any((number(text, mark) or 0) % 1 for mark in ("point", "comma")) for text in numbers)
    return is_scattered or fractions > _MOST_FRACTIONS
