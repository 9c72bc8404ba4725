import math
from dataclasses import dataclass

from triptych.data.images import ImageData
from triptych.data.loading import Batch
from triptych.models.vision_transformer import VisionTransformerConfig
from triptych.runs.image_predictor import ImagePredictor
from triptych.tasks.classification import ClassificationConfig, ClassificationTask


@dataclass(frozen=True, kw_only=True)
class ImageTaskConfig(ClassificationConfig, VisionTransformerConfig):
    """A vision transformer and its training."""


class ImageTask(ClassificationTask):
    config_type = ImageTaskConfig
    data_type = ImageData
    predictor_type = ImagePredictor
    epochs_on_plenty = 8

    def tokens_in(self, batch: Batch) -> int:
        visibility = self.network.embedding.visibility
        return len(batch["inputs"]) * (math.prod(visibility.grid) + visibility.global_tokens)
