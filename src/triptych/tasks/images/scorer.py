"""Scoring an image model."""

from typing import Any

import numpy as np
from PIL import Image

from triptych.tasks.classification.regression import RegressionScorer
from triptych.tasks.classification.scorer import ClassificationScorer, HeadScorer
from triptych.tasks.classification.scores import TOP_K_ACCURACY
from triptych.tasks.images.model import ImageDescription
from triptych.tasks.images.pixels import to_image, with_margin
from triptych.tasks.images.predictor import ImagePredictor


class _ImageScoring(HeadScorer[ImagePredictor]):
    @classmethod
    def options_for(cls, data: Any) -> tuple[str, ...]:
        return ("average_flips", "no_baseline") if data.pretrained else ("average_flips",)

    def shown(self, item: np.ndarray) -> Image.Image:
        # A run saves some images as files to predict on. The margin keeps them from being cropped a second time.
        return to_image(with_margin(item, self.predictor.description.image.center_crop))


class ImageRegressionScorer(_ImageScoring, RegressionScorer[ImagePredictor]):
    pass


class ImageScorer(_ImageScoring, ClassificationScorer[ImagePredictor]):
    reports_top_k = True
    constant_metrics = (TOP_K_ACCURACY,)

    @classmethod
    def suited_to(cls, description: ImageDescription) -> type[HeadScorer[ImagePredictor]]:
        return ImageRegressionScorer if description.classes.scale else cls
