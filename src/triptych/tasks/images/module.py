"""Training and scoring an image classifier."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.errors import InputError
from triptych.tasks.classification.module import ClassificationConfig, ClassificationModule
from triptych.tasks.classification.regression import RegressionScorer
from triptych.tasks.classification.scorer import ClassificationScorer, HeadScorer
from triptych.tasks.classification.scores import TOP_K_ACCURACY
from triptych.tasks.images.model import (
    ImageDescription,
    ImageEmbedding,
    VisionTransformer,
    VisionTransformerConfig,
    Whitening,
    resized_grid,
)
from triptych.tasks.images.pixels import to_image, with_margin
from triptych.tasks.images.predictor import ImagePredictor
from triptych.training.unused import Rule, needs

_IMAGES_FOR_WHITENING = 1000


@dataclass(frozen=True, kw_only=True)
class ImageTaskConfig(ClassificationConfig, VisionTransformerConfig):
    """A vision transformer and its training."""


class ImageModule(ClassificationModule[ImageTaskConfig, ImageDescription]):
    config_type = ImageTaskConfig
    network: VisionTransformer
    few_shot_preset = "finetune-dinov2.yaml"
    unused_rules = (
        *ClassificationModule.unused_rules,
        needs(r"model\.stem_\w+", "model.stem", "convolutional"),
        needs(r"data\.augmentation\.alternate_flips", "data.augmentation.flip", hint=" true"),
        Rule(r"data\.crop_originals", lambda f: f["data.augmentation.crop_scale"] == 1, "nothing is cropped at random"),
    )

    def set_up(self, data: Any, network: nn.Module | None) -> None:
        super().set_up(data, network)
        # The prepared data serves runs with any augmentation, so its own description cannot say this.
        if changes := getattr(getattr(data, "options", None), "augmentation", None):
            self.description = replace(self.description, trained_with_flips=changes.flip)

    def tokens_in(self, batch: Batch) -> int:
        return len(batch["inputs"]) * self._tokens * (self._features is None)

    def measure_data(self, data: Any) -> None:
        for layer in self.network.modules():
            if isinstance(layer, Whitening) and not layer.is_fitted:
                if data is None:
                    raise InputError("model.stem_whitening measures the training images: give fit the DataModule.")
                rows = data.corpus.splits["train"]
                examples = data.examples(rows[:: 1 + len(rows) // _IMAGES_FOR_WHITENING])
                layer.fit(self.description.image.normalise(torch.tensor(example.input)) for example in examples)

    def fit_positions(self, table: Tensor, count: int) -> Tensor:
        return resized_grid(table, math.isqrt(count))

    @property
    def _tokens(self) -> int:
        # A network of the user's need not have the built-in embedding.
        embeddings = (part.visibility for part in self.network.modules() if isinstance(part, ImageEmbedding))
        return next((math.prod(found.grid or ()) + found.global_tokens for found in embeddings), 0)


class _OnImages(HeadScorer[ImagePredictor]):
    @classmethod
    def options_for(cls, data: Any) -> tuple[str, ...]:
        return ("average_flips", "no_baseline") if data.pretrained else ("average_flips",)

    def shown(self, item: np.ndarray) -> Image.Image:
        # A run keeps some as files to predict on, which must not be cropped a second time.
        return to_image(with_margin(item, self.predictor.description.image.center_crop))


class ImageRegressionScorer(_OnImages, RegressionScorer[ImagePredictor]):
    pass


class ImageScorer(_OnImages, ClassificationScorer[ImagePredictor]):
    reports_top_k = True
    constant_metrics = (TOP_K_ACCURACY,)

    @classmethod
    def suited_to(cls, description: ImageDescription) -> type[HeadScorer[ImagePredictor]]:
        return ImageRegressionScorer if description.classes.scale else cls
