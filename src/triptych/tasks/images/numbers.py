"""Images that a table holds as numbers: in a column for each pixel, or all in one cell."""

import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from triptych.data.files import columns
from triptych.data.files.profiles import profiles
from triptych.data.files.reading import Reading
from triptych.data.files.table import Row, Table, columns_meant, plain
from triptych.errors import InputError

_FEWEST_PIXELS = 16
_PIXEL_NAME = re.compile(r"(pixel|pix|px|p|x|v|column|feature)?\d+(x\d+)?")
_PLANES_ARE_SMOOTHER = 0.8


def with_pictures(table: Table, label: columns.Choice = None, reading: Reading | None = None) -> Table:
    """Returns the table with an image file's bytes in place of each row's pixel values, if its rows hold those."""
    if names := _pixel_columns(table, label):
        kind = "a column for each pixel"
    else:
        first, kind = next(iter(table.sample(1)), {}), "pixels as numbers"
        others = columns.obvious_columns(table, columns.IMAGE) or set(first) - set(
            columns.obvious_columns(table, columns.LABEL)
        )
        if not (names := [name for name in first if name in others and _holds_pixels(first[name])][:1]):
            return table

    def numbers(cells: dict[str, Any]) -> np.ndarray:
        values = [cells.get(name) for name in names] if names[1:] else cells.get(names[0])
        return np.asarray(re.split(r"[\s,;\[\]]+", values.strip(" []")) if isinstance(values, str) else values, "f")

    sample = (_attempt(numbers, cells) for cells in table.sample())
    usable = [array for array in sample if array is not None and np.isfinite(array).all()]
    encode = _encoder(usable, table.name, reading or Reading())
    taken = set(names)
    kept = [name for name in table.columns if name not in taken]

    def rows() -> Iterator[Row]:
        for row in table.rows():
            cells = {name: row.cells.get(name) for name in kept}
            if row.problem or row.is_blank:
                yield row._replace(cells=cells)
            elif image := _attempt(encode, _attempt(numbers, row.cells)):
                yield row._replace(cells=cells | {"image": image})
            else:
                yield Row(row.place, cells, "its pixels are not numbers that fill an image, on the others' scale")

    return replace(table, columns=[*kept, "image"], rows=rows, kind=f"{table.kind} with {kind}")


def _attempt(read: Callable[[Any], Any], given: Any) -> Any:
    try:
        return None if given is None else read(given)
    except (ValueError, TypeError):
        return None


def _is_square(count: int) -> bool:
    return count >= _FEWEST_PIXELS and any(n * math.isqrt(count // n) ** 2 == count for n in (1, 3))


def _holds_pixels(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(re.fullmatch(r"[\d\s,;.\[\]e-]+", cell)) and _is_square(len(re.findall(r"[\d.e-]+", cell)))
    array = _attempt(partial(np.asarray, dtype="f"), cell) if isinstance(cell, list | np.ndarray) else None
    return array is not None and (array.ndim > 1 or _is_square(array.size))


def _pixel_columns(table: Table, label: columns.Choice) -> list[str]:
    if len(table.columns) < _FEWEST_PIXELS or columns.obvious_columns(table, columns.IMAGE):
        return []
    names = [name for name in table.columns if _PIXEL_NAME.fullmatch(plain(name))]
    if not _is_square(len(names) - 1):
        return names if _is_square(len(names)) else []
    ends = [column for name in columns.column_names(label) for column in columns_meant(name, table.columns)]
    if not (ends := [name for name in ends if name in names]):
        # The label is the first or the last. A pixel in a corner is mostly black, or takes many values.
        found = (own for own in profiles(table, [names[0], names[-1]]) if own.is_category)
        ends = [own.name for own in found if max(own.values.values()) < 0.9 * own.values.total()]
    if len(ends) != 1:
        first, last = (table.columns.index(name) + 1 for name in (names[0], names[-1]))
        raise InputError(
            f"{table.name} has one column more than an image has pixels. Say which is the label, with "
            f"--data.label_column {first} or --data.label_column {last}. To predict, leave that column out."
        )
    return [name for name in names if name != ends[0]]


def _encoder(sample: list[np.ndarray], name: str, reading: Reading) -> Callable[[np.ndarray], bytes]:
    """Gives a function from pixel values to a TIFF file. The first images settle the scale and the order of colours."""
    low, high = min((a.min() for a in sample), default=0), max((a.max() for a in sample), default=0)
    is_eight_bit = reading.settle("eight_bit", bool(low >= 0 and high <= 255))
    factor = 255 if is_eight_bit and high <= 1 else 1

    def roughness(in_planes: bool) -> float:
        shaped = (_shaped(array, in_planes) for array in sample if array.ndim == 1 and _is_square(array.size))
        return sum(float(np.abs(np.diff(image, axis=axis)).mean()) for image in shaped for axis in (0, 1))

    in_planes = reading.settle("planes", roughness(True) < _PLANES_ARE_SMOOTHER * roughness(False))
    shaped = partial(_shaped, in_planes=in_planes)
    if not is_eight_bit and np.ndim(_attempt(shaped, sample[0])) == 3:
        raise InputError(f"{name} has colours from {low:g} to {high:g}: scale them from 0 to 1, or from 0 to 255.")

    def encode(array: np.ndarray) -> bytes:
        image = shaped(array) * factor
        if not np.isfinite(image).all() or (is_eight_bit and not -0.5 < image.min() <= image.max() < 255.5):
            return b""
        Image.fromarray(image.round().astype(np.uint8) if is_eight_bit else image).save(file := io.BytesIO(), "tiff")
        return file.getvalue()

    return encode


def _shaped(array: np.ndarray, in_planes: bool) -> np.ndarray:
    """Reshapes pixel values to (height, width), or to (height, width, channels)."""
    if array.ndim < 2:
        channels = 1 if math.isqrt(array.size) ** 2 == array.size else 3
        side = math.isqrt(array.size // channels)
        array = array.reshape(channels, side, side) if in_planes else array.reshape(side, side, channels)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    return array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
