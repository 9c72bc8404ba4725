"""Labelled images, from folders, a table or one of torchvision's sets."""

import contextlib
import itertools
import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from triptych._support.places import cache_root
from triptych.data.cache import cache_key
from triptych.data.files import columns
from triptych.data.files.layout import entries, split_of_value
from triptych.data.files.split_column import SplitColumn
from triptych.data.files.table import HeaderHint, Row, Table, match_column, plain
from triptych.data.reader import Example, Stored
from triptych.data.shards import Shards
from triptych.data.sources import Source
from triptych.errors import InputError, listing, require
from triptych.tasks.classification.labelling_reader import LabellingReader
from triptych.tasks.images import pixels
from triptych.tasks.images.cells import ImageCells
from triptych.tasks.images.config import ImageOptions
from triptych.tasks.images.files import ImageSource, is_image_file
from triptych.tasks.images.numbers import with_pictures
from triptych.tasks.images.pixels import ImageFormat, Resize, ValueRange
from triptych.tasks.images.store import Decoder, Decoding, Measuring, address, in_groups

logger = logging.getLogger(__name__)

_BY_TRAIN_FLAG = {"train": {"train": True}, "test": {"train": False}}
_TWO_SPLITS = {"train": {"split": "train"}, "test": {"split": "test"}}

_LARGEST_CHOSEN_SIZE = 64
_FEWEST_GREY_LEVELS = 8
_SECONDS_BETWEEN_REPORTS = 30


_THREE_SPLITS = {**_TWO_SPLITS, "validation": {"split": "val"}}
_SPLIT_ARGUMENTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["MNIST", "FashionMNIST", "KMNIST", "QMNIST", "USPS", "CIFAR10", "CIFAR100"], _BY_TRAIN_FLAG),
    **dict.fromkeys(["SVHN", "STL10", "Food101", "GTSRB"], _TWO_SPLITS),
    **dict.fromkeys(["Flowers102", "DTD", "FGVCAircraft"], _THREE_SPLITS),
    "OxfordIIITPet": {"train": {"split": "trainval"}, "test": {"split": "test"}},
    "EuroSAT": {"train": {}},
}


def built_in_source(path: str) -> Source | None:
    """Opens the set that `torchvision:CIFAR10` names, or plain `cifar10` if no such path exists."""
    name = {plain(name): name for name in _SPLIT_ARGUMENTS}.get(plain(path.removeprefix("torchvision:")))
    if path.startswith("torchvision:"):
        require(name, f"{path} is not known. The torchvision sets are {listing(_SPLIT_ARGUMENTS, 20)}.")
    if name is None or Path(path).exists() or "/" in path:
        return None
    return Source({split: [_table(name, split, how)] for split, how in _SPLIT_ARGUMENTS[name].items()}, [name])


def _table(name: str, split: str, arguments: dict[str, Any]) -> Table:
    import torchvision

    try:
        with contextlib.redirect_stdout(sys.stderr):
            dataset = getattr(torchvision.datasets, name)(cache_root() / "torchvision", download=True, **arguments)
    except (RuntimeError, OSError) as error:
        raise InputError(f"torchvision cannot download {name}: {' '.join(str(error).split())[:200]}") from error

    def rows() -> Iterator[Row]:
        for index in range(len(dataset)):
            image, label = dataset[index]
            yield Row(f"{name} ({split}), image {index + 1}", {"image": image, "label": int(label)})

    names = {"label": list(dataset.classes)} if hasattr(dataset, "classes") else {}
    return Table(f"{name} ({split})", ["image", "label"], rows, class_names=names)


class ImageReader(LabellingReader[ImageOptions]):
    """Gives uint8 (channels, size, size) arrays or, if it has `shards` to write them into, their addresses."""

    task, input_role = "images", "image"
    resize: Resize = "quick"
    shards: Shards | None = None
    _last_cells: ImageCells | None = None

    def fit(self, image: ImageFormat) -> None:
        """Makes this reader prepare images in the format that a trained model takes."""
        self.shape, self.resize = (image.size, image.channels), image.resize
        self.center_crop = image.center_crop
        if self.is_closed or (image.value_range and self.options.fit_value_range):
            self.value_range = image.value_range

    @cached_property
    def center_crop(self) -> float | None:
        return self.options.center_crop

    @cached_property
    def source(self) -> Source:
        return built_in_source(self.options.path) or super().source

    @property
    def header_hint(self) -> HeaderHint:
        return columns.header_hint(
            columns.IMAGE, columns.LABEL, chosen=self._named_columns("image_column", "label_column")
        )

    def files(self) -> Iterable[Path]:
        seen = set()
        for file in itertools.chain(self.source.files(), self._named_files()):
            if (name := hash(str(file))) not in seen:  # A table's images may lie in the folder that is read.
                seen.add(name)
                yield file

    def _named_files(self) -> Iterator[Path]:
        """Yields the files that tables name. The cache notes a table that holds all its images, to spare reading it."""
        reader, options = self._lookahead(), self.options
        for split, part in ((name, own) for name in self.source.parts for own in self._parts(name)):
            if isinstance(part, Path) and part.is_dir():
                continue
            settings = [part.name, split, options.image_column, options.sheet, options.header, self.source.versions]
            note = cache_root() / "self-contained" / cache_key(settings, [part] if isinstance(part, Path) else [])
            if note.exists():
                continue
            try:
                (column,) = reader._input_columns(table := reader._table(part, split))
            except InputError:  # Reading it says what is wrong, or sets it aside.
                continue
            names_files = False
            for row in table.rows():
                image = reader._cells(table).image(row.cells.get(column))
                if isinstance(image, Image.Image):  # torchvision's sets give nothing else, and are slow to read.
                    break
                if isinstance(image, Path):
                    names_files = True
                    yield image
            if not names_files:
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Chooses the size and channels that suit the training images."""
        sides, channels = np.sqrt(self._measures[:, 0]), int(self._measures[:, 1].max(initial=1))
        # A multiple of 4 has several patch sizes that divide it.
        size = min(_LARGEST_CHOSEN_SIZE, 4 * math.ceil(np.median(sides if len(sides) else [1]) / 4))
        if not self.options.image_size and (sides != size).any():
            self.report.found("images of other sizes (see --data.image_size)")
        return self.options.image_size or size, channels

    @cached_property
    def value_range(self) -> ValueRange | None:
        """Gives the range of values of the training images that have more than 8 bits, if there are any."""
        extremes = self._measures[~np.isnan(self._measures[:, 2]), 2:].tolist()
        if not extremes or not self.options.fit_value_range:
            return None
        low, high = pixels.fitting_range(extremes)
        flat = sum(0 < 255 * (top - bottom) < _FEWEST_GREY_LEVELS * (high - low) for bottom, top in extremes)
        found = f"{flat:,} images that keep fewer than {_FEWEST_GREY_LEVELS} grey levels"
        if 10 * flat > len(extremes):
            self.reading.unsettled(
                f"The images' values run from {low:g} to {high:g}, which leaves {found}. Clip outliers, or scale "
                "each image by its type with --data.fit_value_range false."
            )
        if flat:
            self.report.found(found)
        return low, high

    @cached_property
    def _measures(self) -> np.ndarray:
        """Gives each training image's area and channels and, if it has over 8 bits, its lowest and highest value."""
        jobs = (Measuring(group) for group in in_groups(self._survey("train"), lambda source: source))
        if self.shards:
            made = self._with_progress(self.shards.make((job, job.sources) for job in jobs), "Measured", "train")
            found = (rows for _, rows, _ in made)
        else:
            found = (job.run() for job in jobs)
        # An image that cannot be measured is reported when it is decoded.
        measured = ([row for row in rows if not isinstance(row, str)] for rows in found)
        return np.concatenate([np.empty((0, 4)), *(np.reshape(rows, (-1, 4)) for rows in measured)])

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(*self.shape, self.resize, self.value_range, self.center_crop)

    def _to_load(self, split: str) -> Iterator[Example]:
        if not self.shards:
            yield from super()._to_load(split)
            return
        groups = in_groups(super()._to_load(split), lambda example: example.input)
        keeps_originals = self.options.keeps_originals and split == "train"
        jobs = ((Decoding([e.input for e in group], self._decoder, keeps_originals), group) for group in groups)
        for shard, outcomes, group in self._with_progress(self.shards.make(jobs), "Decoded", split):
            for row, (example, outcome) in enumerate(zip(group, outcomes, strict=True)):
                stored = InputError(outcome) if isinstance(outcome, str) else Stored(address(shard, row), *outcome)
                yield example._replace(input=stored)

    @staticmethod
    def _with_progress(made: Iterator[tuple[str, Any, list[Any]]], verb: str, split: str) -> Iterator[Any]:
        count, reported = 0, time.monotonic()
        for shard in made:
            count += len(shard[2])
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                logger.info(f"{verb} {count:,} images of {split}.")
                reported = time.monotonic()
            yield shard

    def _survey(self, split: str) -> Iterable[ImageSource]:
        return (example.input for example in self._lookahead().examples(split) if example.input is not None)

    def _input_columns(self, table: Table) -> list[str]:
        if (chosen := self._chosen("image_column", table)) is None:
            return [self._cells(table).column("--data.image_column")]
        return [match_column(str(chosen), table.columns, table.name, "--data.image_column")]

    def _find_split_column(self, table: Table) -> SplitColumn | None:
        """One table may list the images of both `train/` and `test/`."""
        if (found := super()._find_split_column(table)) or not Path(table.name).is_file():
            return found
        folders = {split_of_value(entry.name) for entry in entries(table.folder) if entry.is_dir()}
        if "train" not in folders or not folders - {None, *self.source.parts}:
            return None
        try:
            (column,), cells = self._input_columns(table), ImageCells(table)
        except InputError:  # Reading the table says what is wrong.
            return None
        return SplitColumn({}, "train", locate=lambda row: cells.folder_split(row.get(column))).counted_in(table)

    def _shaped(self, table: Table) -> Table:
        return with_pictures(table, self.options.label_column, self.reading)

    def _cells(self, table: Table) -> ImageCells:
        if self._last_cells is None or self._last_cells.table is not table:
            self._last_cells = ImageCells(table)
        return self._last_cells

    def _row_input(self, table: Table, values: list[Any]) -> ImageSource | None:
        image = self._cells(table).image(values[0])
        return self._use(image) if isinstance(image, Path) else image

    def _is_example(self, file: Path) -> bool:
        return is_image_file(file)

    def _for_labeller(self, raw: ImageSource | None) -> ImageSource | None:
        """It reads the original at its own size."""
        return raw

    def _load(self, raw: ImageSource | Stored | InputError | None) -> np.ndarray | Stored:
        if isinstance(raw, InputError):
            raise raw
        return raw if isinstance(raw, Stored) else self._decoder.pixels(raw)
