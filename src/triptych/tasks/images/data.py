import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from triptych.data.corpus import Corpus, CorpusFacts
from triptych.data.loader import Batch
from triptych.data.module import DataModule, Length
from triptych.data.plan import Shard
from triptych.data.reader import Example
from triptych.data.shards import Shards
from triptych.errors import require
from triptych.tasks.classification.summary import describe_classes
from triptych.tasks.images.config import Augmentation, ImageOptions
from triptych.tasks.images.model import ImageDescription
from triptych.tasks.images.pixels import ImageFormat
from triptych.tasks.images.reader import ImageReader
from triptych.tasks.images.store import ImageStore

logger = logging.getLogger(__name__)

_IMAGES_FOR_STATISTICS = 5000
_LARGE_SIZE = 128


class ImageData(DataModule[ImageOptions, ImageDescription]):
    task = "images"
    epochs_on_plenty = 8
    fine_tuning = Length(steps=100, fewest_epochs=3, most_epochs=6)
    options_type = ImageOptions
    target_type = pa.list_(pa.string())

    def reader(self, description: ImageDescription | None = None) -> ImageReader:
        reader = ImageReader(self.options, description.classes if description else None)
        if description:
            reader.fit(description.image)
        elif self.inherited:
            require(self.options.image_size, "data.image_size must be set with model.pretrained, which has its own.")
            own = {"size": self.options.image_size, "center_crop": self.options.center_crop}
            reader.fit(replace(self.inherited.description.image, **own))
        return reader

    @property
    def preparation_settings(self) -> dict[str, Any]:
        return super().preparation_settings | {"crop_originals": self.options.keeps_originals}

    @property
    def useful_workers(self) -> int:
        changes = self.options.augmentation
        if changes.crop_scale < 1 or changes.randaugment or changes.erasing:  # These are slow: they go image by image.
            return 16
        return 4 if self.description.image.size >= _LARGE_SIZE else super().useful_workers

    @property
    def is_augmented(self) -> bool:
        return self.options.augmentation != Augmentation()

    @cached_property
    def store(self) -> ImageStore:
        return ImageStore(self.folder, self.description.image.size)

    def examples(self, rows: np.ndarray) -> Iterator[Example]:
        return (example._replace(input=self.store.pixels(example.input)) for example in super().examples(rows))

    def collate(self, rows: np.ndarray) -> Batch:
        # torchvision takes seconds to import, and only training needs it.
        from triptych.tasks.images.augmentation import augment, crop_originals

        image, changes, addresses = self.description.image, self.options.augmentation, self.corpus.take("input", rows)
        if self.options.keeps_originals:
            pixels = crop_originals(map(self.store.original, addresses), image, changes.crop_scale)
            changes = replace(changes, crop_scale=1.0)
        else:
            pixels = torch.from_numpy(np.stack(list(map(self.store.pixels, addresses))))
        targets = self.description.classes.targets(self.corpus.take("target", rows)).float()
        images, targets = augment(pixels, targets, image, changes)
        return {"inputs": images, "targets": targets}

    def batch_of(self, shard: Shard) -> Batch:
        from triptych.tasks.images.augmentation import mirror

        batch, changes = super().batch_of(shard), self.options.augmentation
        if changes.flip and changes.alternate_flips:
            batch["inputs"] = mirror(batch["inputs"], self._first_flips[shard.rows] ^ bool(shard.epoch % 2))
        return batch

    @cached_property
    def _first_flips(self) -> Tensor:
        return torch.from_numpy(np.random.default_rng(self.seed).random(len(self.corpus.examples)) < 0.5)

    def _write_corpus(self, folder: Path, reader: ImageReader) -> CorpusFacts:
        reader.shards = shards = Shards(folder)
        facts = super()._write_corpus(folder, reader)
        shards.remove_unused()
        if shards.reused:
            logger.info(f"Kept {shards.reused:,} shards from an earlier attempt.")
        if self.options.keeps_originals:
            # Training sees more than the squares, so a run that cropped from those cannot be continued on this.
            facts.fingerprint["train"] = hashlib.sha256(facts.fingerprint["train"].encode()).hexdigest()[:16]
            corpus, store = Corpus.open(folder), ImageStore(folder, reader.shape[0])
            addresses = corpus.stream("input", corpus.splits["train"])
            facts.fingerprint["originals"] = store.fingerprint_of_originals(addresses)
        return facts

    def describe(
        self, folder: Path, reader: ImageReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[ImageDescription, dict[str, Any]]:
        classes, details = describe_classes(reader, corpus, facts)
        size, channels = reader.shape
        image = self.inherited.description.image if self.inherited else _measure(corpus, ImageStore(folder, size))
        image = replace(image, size=size, value_range=reader.value_range, center_crop=reader.center_crop)
        column = reader.report.columns.get("image", [None])[0]
        description = ImageDescription(image=image, image_column=column, classes=classes)
        shape = {"image_size": size, "channels": channels, "center_crop": image.center_crop}
        return description, {**details, **shape, "value_range": image.value_range}


def _measure(corpus: Corpus, store: ImageStore) -> ImageFormat:
    train = corpus.splits["train"]
    rows = train[:: 1 + len(train) // _IMAGES_FOR_STATISTICS]
    images = (store.pixels(address) / 255 for address in corpus.stream("input", rows))
    mean, square = sum(np.stack([values.mean((1, 2)), (values**2).mean((1, 2))]) for values in images) / len(rows)  # type: ignore[misc]
    deviation = np.sqrt((square - mean**2).clip(1e-4))
    return ImageFormat(store.size, tuple(mean.round(4).tolist()), tuple(deviation.round(4).tolist()))
