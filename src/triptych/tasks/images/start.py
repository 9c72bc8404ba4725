"""An image model's start: positions for another size of image, and whitening that is measured on the data."""

import math
from typing import Any

import torch
from torch import Tensor

from triptych.errors import require
from triptych.tasks.classification.start import ClassifierStart
from triptych.tasks.images.model import Whitening, resized_grid

_IMAGES_FOR_WHITENING = 1000


class ImageStart(ClassifierStart):
    few_shot_preset = "finetune-dinov2.yaml"

    def fit_positions(self, table: Tensor, count: int) -> Tensor:
        return resized_grid(table, math.isqrt(count))

    def setup(self, stage: str, data: Any) -> None:
        for layer in self.module.network.modules():
            if stage == "fit" and isinstance(layer, Whitening) and not layer.is_fitted:
                require(data, "model.stem_whitening measures the training images: give fit the DataModule.")
                rows, image = data.corpus.splits["train"], self.module.description.image
                examples = data.examples(rows[:: 1 + len(rows) // _IMAGES_FOR_WHITENING])
                layer.fit(image.normalise(torch.tensor(example.input)) for example in examples)
        super().setup(stage, data)
