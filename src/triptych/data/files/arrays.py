"""Reads NumPy's .npz files. Each array is a column, and a split in its name says which table it belongs to."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from triptych.data.files.archives import ExpansionLimit
from triptych.data.files.layout import split_named
from triptych.data.files.table import Row, Table, unique_names
from triptych.errors import InputError, require

_USUAL_NAMES = {
    **dict.fromkeys(["x", "data", "images", "imgs", "arr 0"], "image"),
    **dict.fromkeys(["y", "labels", "targets", "arr 1"], "label"),
}


def array_sections(path: Path) -> list[str]:
    with _opened(path) as arrays:
        return list(dict.fromkeys(section for section, _ in map(_section_and_column, arrays) if section))


def open_arrays(path: Path, section: str | None) -> Table:
    with _opened(path) as stored:
        named = {key: name for key in stored for own, name in [_section_and_column(key)] if section in (own, None)}
        arrays = {key: array for key in named if (array := stored[key]).ndim}
    require(arrays, f"{path} is empty.")
    count = len(max(arrays.values(), key=np.size))
    arrays = {key: array for key, array in arrays.items() if len(array) == count}
    name, columns = f"{path} ({section})" if section else str(path), unique_names(map(named.get, arrays))

    def rows() -> Iterator[Row]:
        for number, cells in enumerate(zip(*arrays.values(), strict=True), 1):
            yield Row(f"{name}, row {number}", dict(zip(columns, map(_cell, cells), strict=True)))

    return Table(name, columns, rows, folder=path.parent, kind="NumPy arrays")


def _cell(value: Any) -> Any:
    if value.size == 1:
        return item.decode(errors="replace") if isinstance(item := value.item(), bytes) else item
    return value.tolist() if value.ndim == 1 else value


def _section_and_column(key: str) -> tuple[str | None, str]:
    """Parses an array's name into its split and its column: `x_train` and `trainImages` are both train's images."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-zX])(?=[A-Z])|(?<=^[XY])(?=t|v)", " ", key).lower())
    rest = " ".join(word for word in words if not split_named(word))
    return next(filter(split_named, words), None), _USUAL_NAMES.get(rest, rest or key)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as zipped:
            ExpansionLimit(path).spend(sum(entry.file_size for entry in zipped.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as NumPy arrays without Python objects ({error}).") from error
