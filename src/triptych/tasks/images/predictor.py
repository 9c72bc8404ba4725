import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triptych.data.files.table import Table
from triptych.errors import InputError, require
from triptych.models.inputs import InputReader
from triptych.models.predictor import BATCH_SIZE, Card, OnnxGraph
from triptych.models.subjects import Label, Labels, Subject, one_hot
from triptych.tasks.classification.predictor import Classifier
from triptych.tasks.images.cells import ImageCells
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.files import NamedImage, is_image_file
from triptych.tasks.images.model import ImageDescription, VisionTransformer
from triptych.tasks.images.numbers import with_pictures
from triptych.tasks.images.pixels import load_pixels

logger = logging.getLogger(__name__)


class ImageInputs(InputReader):
    """A line or a cell names an image, and a cell may also hold one."""

    file_kind, takes_text = "images", False

    def is_input_file(self, file: Path) -> bool:
        return is_image_file(file)

    def from_line(self, line: str, folder: Path) -> Path | str:
        return line.strip() and self.from_file(folder / line.strip())

    def from_file(self, file: Path) -> Path:
        self.guard(file)
        return file

    def from_cells(self, table: Table, place: str, cells: list[Any]) -> NamedImage | None:
        image = self._cells(table).image(cells[0])
        if isinstance(image, Path):
            place = f"{place}, {self.from_file(image)}"
        return NamedImage(place, image) if image else None

    def open_table(self, path: Path, section: str | None) -> Table:
        return with_pictures(super().open_table(path, section), reading=self.reading)

    def obvious_column(self, table: Table) -> str:
        return self._cells(table).column("--column")

    def _cells(self, table: Table) -> ImageCells:
        return self._known.get(table.name) or self._known.setdefault(table.name, ImageCells(table))

    @cached_property
    def _known(self) -> dict[str, ImageCells]:
        return {}


class ImagePredictor(Classifier[VisionTransformerConfig, ImageDescription]):
    """Takes paths, PIL images or the bytes of image files."""

    config_type = VisionTransformerConfig
    description_type = ImageDescription
    reader_type = ImageInputs
    network_type = VisionTransformer
    options = ("top_k", "skip_bad", "average_flips")
    sample = ("fashion-mnist/test.parquet", "image")
    card = Card("image-classification", "An image classifier", '"photo.jpg"')

    def check_options(self, options: dict[str, Any], *, shows_scores: bool = True) -> None:
        super().check_options(options, shows_scores=shows_scores)
        flips = self.description.trained_with_flips
        why = "nothing records that this one was" if flips is None else "this one was not"
        require(
            flips or not options.get("average_flips"),
            f"--average_flips is for a model that was trained with flips, and {why}: leave it out, or train with "
            "--data.augmentation.flip true if a mirror image keeps its label.",
        )

    def encode(self, inputs: list[Any], first: int = 1) -> list[Any]:
        return [self._pixels(item, number) for number, item in enumerate(inputs, first)]

    def features(
        self,
        encoded: Sequence[np.ndarray],
        batch_size: int = BATCH_SIZE,
        *,
        through: Any = None,
        average_flips: bool = False,
    ) -> Tensor:
        """Gives the images' features. The head is linear, so averaging over flips here averages their logits too."""
        self.check_options({"average_flips": average_flips})
        image, network = self.description.image, through or self.network.features
        blank = np.zeros((image.channels, image.size, image.size), np.uint8)

        def run(batch: list[np.ndarray]) -> Tensor:
            pixels = torch.from_numpy(np.stack([item if len(item) else blank for item in batch]))
            inputs = self.prepare(pixels.to(self.device))
            return (network(inputs) + network(inputs.flip(-1))) / 2 if average_flips else network(inputs)

        return torch.stack(self.in_batches(encoded, batch_size, run))

    def prepare(self, inputs: Tensor) -> Tensor:
        return self.description.image.normalise(inputs)

    def predict_chunk(
        self, inputs: list[Any], first: int, batch_size: int, *, skip_bad: bool = False, **options: Any
    ) -> list[dict[str, Any]]:
        if skip_bad:
            inputs = [self._readable(item, number) for number, item in enumerate(inputs, first)]
        return super().predict_chunk(inputs, first, batch_size, **options)

    def subject(self, item: Any) -> Subject:
        self.require_part("has_cls")
        (pixels,), network = self.encode([item]), self.network
        require(len(pixels), "There is no image to look at.")
        inputs, visibility = self.description.image.normalise(torch.tensor(pixels)[None]), network.embedding.visibility
        (rows, columns), leading = visibility.grid, visibility.global_tokens
        names = ["[CLS]"] * network.has_cls + [f"[R{number}]" for number in range(leading - network.has_cls)]
        labels = Labels.control(*names) + Labels([Label(f"{r},{c}", " ") for r in range(rows) for c in range(columns)])
        patches = (torch.arange(len(labels)) >= leading) / (rows * columns)

        def without(masks: list[Tensor]) -> Tensor:
            side, gone = inputs.shape[-1] // columns, torch.stack(masks).view(-1, 1, rows, columns)
            return inputs * ~gone.repeat_interleave(side, 2).repeat_interleave(side, 3)

        readout = one_hot(0, len(labels)) if network.has_cls else patches
        return replace(self._subject(item, inputs, labels, readout, without), pixels=pixels, grid=(rows, columns))

    def onnx_graph(self) -> OnnxGraph:
        image = self.description.image
        example = torch.zeros(3, image.channels, image.size, image.size, dtype=torch.uint8)
        how = "resize it whole"
        if image.center_crop:
            how = f"keep the central square after resizing its shorter side to {int(image.size / image.center_crop)}"
        usage = (
            "`pixels`: uint8 (batch, channels, size, size), RGB or grey and not normalised. Turn the image upright, "
            f"put any transparency on white, and {how}: bicubically, unless `resize` below is bilinear"
        )
        axes = {0: torch.export.Dim("batch")}
        return self._graph(OnnxGraph(self._calibrated(), "pixels", example, axes, usage))

    def _readable(self, item: Any, number: int) -> np.ndarray | None:
        try:
            pixels = self._pixels(item, number)
        except InputError as error:
            logger.warning(f"No prediction for {error}")
            return None
        return pixels if len(pixels) else None

    def _pixels(self, item: Any, number: int) -> np.ndarray:
        image = self.description.image
        if isinstance(item, np.ndarray) and (item.dtype, item.shape) == (np.uint8, (image.channels, *[image.size] * 2)):
            return item  # A reader has prepared it.
        if item is None or (isinstance(item, str) and not item):
            return np.empty(0, np.uint8)
        name = item if isinstance(item, str | PathLike) else f"Input {number}"
        name, source = item if isinstance(item, NamedImage) else (name, item)
        require(
            isinstance(source, str | PathLike | bytes | Image.Image),
            f"{name} is of type {type(source).__name__}: give a path, a PIL image or the bytes of an image file.",
        )
        try:
            return load_pixels(source, image.size, image.channels, image.resize, image.value_range, image.center_crop)
        except InputError as error:
            raise InputError(f"{name}: {error}.") from error
