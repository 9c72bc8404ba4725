"""The image that a table's cell holds or names."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from triptych.data.files import columns
from triptych.data.files.layout import entries, folder_split, split_named, split_of_value
from triptych.data.files.table import Table
from triptych.data.files.text import cell_text
from triptych.errors import InputError
from triptych.tasks.images.files import ImageSource, is_image_file

_DEEPEST_SEARCH = 4
_NO_SPLIT = "none"


class ImageCells:
    """Finds the images of a table. A path starts from its folder, or is sought below it, with or without a suffix."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._listings: dict[Path, set[str]] = {}

    def image(self, cell: Any) -> ImageSource | None:
        if isinstance(cell, dict):  # The hub's cells are {"bytes": ..., "path": ...}.
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes) or hasattr(cell, "getbands"):
            return cell
        if not (written := cell_text(cell).replace("\\", "/")):
            return None
        path = self.table.folder / Path(written).expanduser()
        if self._is_file(path):
            return path
        found = [file for file in self._named(written) if self._split in (None, self._split_of(file))]
        if found[1:]:
            raise InputError(f"{self.table.name}: {written!r} could be {found[0]} or {found[1]}: give its whole path.")
        return found[0] if found else path

    def column(self, option: str) -> str:
        """Chooses the column with an obvious name, or else the one whose cells are images or name them."""
        if columns.obvious_columns(self.table, columns.IMAGE):
            return columns.choose_column(self.table, None, columns.IMAGE, option)
        rows = self.table.sample()
        # A column of labels may name a few images by chance, but not another in each row.
        cells = {name: [row[name] for row in rows if self._is_image(row.get(name))] for name in self.table.columns}
        likely = [name for name, own in cells.items() if 2 * len(set(map(str, own))) > len(rows)]
        if len(likely) != 1:
            raise columns.unclear(self.table, "image", option, likely)
        return likely[0]

    def _is_file(self, path: Path) -> bool:
        """One listing of a folder spares a call for each image, which is slow on a network's file system."""
        if path.parent not in self._listings:
            self._listings[path.parent] = _plain_files(path.parent)
        try:
            return path.name in self._listings[path.parent] or path.is_file()
        except (OSError, ValueError):  # A cell may be too long for a file name.
            return False

    def _is_image(self, cell: Any) -> bool:
        if isinstance(cell, bytes | dict):
            return isinstance(cell, bytes) or "bytes" in cell
        written = cell_text(cell).replace("\\", "/")
        return bool(written) and (self._is_file(self.table.folder / written) or bool(self._named(written)))

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        """Indexes the images below the table's folder by their names, with and without the suffix."""
        found = defaultdict(list)
        for file in _images_below(self.table.folder, _DEEPEST_SEARCH):
            found[file.name].append(file)
            found[file.stem].append(file)
        return found

    def _named(self, written: str) -> list[Path]:
        *folders, name = Path(written).parts or [""]
        files = self._files.get(name, [])
        return [file for file in files if not folders or [*file.parent.parts[-len(folders) :]] == folders]

    def folder_split(self, cell: Any) -> str | None:
        """Names the split whose folder, below the table's, holds the cell's image."""
        if not isinstance(image := self.image(cell), Path) or not image.is_relative_to(self.table.folder):
            return None
        return next(filter(None, map(split_of_value, image.relative_to(self.table.folder).parts[:-1])), None)

    def _split_of(self, file: Path) -> str:
        folders = file.relative_to(self.table.folder).parts[:-1]
        return next(filter(None, (folder_split(Path(name))[0] for name in folders)), _NO_SPLIT)

    @cached_property
    def _split(self) -> str | None:
        """Names the split that the table means, if splits share file names, as `train/1.jpg` and `test/1.jpg` do."""
        if all(len(set(map(self._split_of, files))) == 1 for files in self._files.values() if files[1:]):
            return None
        name = Path(self.table.name).name
        own = split_named(name) or ("test" if "submission" in name.lower() else "train")
        present = Counter(self._split_of(file) for files in self._files.values() for file in files)
        return own if own in present else "train" if "train" in present and own == "validation" else _NO_SPLIT


def _images_below(folder: Path, depth: int) -> Iterator[Path]:
    try:
        content = entries(folder)
    except PermissionError:
        return
    for entry in content:
        if is_image_file(entry):
            yield entry
        elif depth and entry.is_dir():
            yield from _images_below(entry, depth - 1)


def _plain_files(folder: Path) -> set[str]:
    try:
        with os.scandir(folder) as content:
            return {entry.name for entry in content if entry.is_file(follow_symlinks=False)}
    except (OSError, ValueError):
        return set()
