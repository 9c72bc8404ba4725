"""The LightningModule of an image classifier: its forward pass, its loss and its metrics."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, SpearmanCorrCoef
from torchmetrics.classification import MulticlassAccuracy, MultilabelExactMatch, MultilabelF1Score

from triptych.data.loader import Batch
from triptych.tasks.classification.calibration import ClassifierScoring
from triptych.tasks.classification.config import PLAIN_SETTINGS
from triptych.tasks.classification.losses import binary_cross_entropy, cross_entropy, squared_error
from triptych.tasks.classification.metrics import MacroF1, quietly
from triptych.tasks.classification.scores import TOP_K, TOP_K_ACCURACY, has_top_k
from triptych.tasks.classification.teacher import ClassifierTeacher
from triptych.tasks.images.config import ImageTaskConfig
from triptych.tasks.images.model import ImageDescription, ImageEmbedding, VisionTransformer
from triptych.tasks.images.start import ImageStart
from triptych.tasks.images.unused import UNUSED_RULES
from triptych.training.module import TaskModule


class ImageModule(TaskModule[ImageTaskConfig, ImageDescription]):
    """Gives an image one class, several classes or a number, as its data has."""

    config_type, start_type, plain_settings = ImageTaskConfig, ImageStart, PLAIN_SETTINGS
    teacher_type, scoring_type, unused_rules = ClassifierTeacher, ClassifierScoring, UNUSED_RULES
    network: VisionTransformer

    def forward(self, images: Tensor) -> Tensor:
        """Takes normalised (batch, channels, size, size) images, and gives (batch, classes) logits."""
        return self.network(images)

    def summed_loss(self, batch: Batch) -> Tensor:
        return self.loss_of(*self.outputs_and_targets(batch))

    def loss_of(self, logits: Tensor, targets: Tensor) -> Tensor:
        classes = self.description.classes
        if classes.scale:
            return squared_error(logits, targets)
        loss = binary_cross_entropy if classes.multilabel else cross_entropy
        return loss(logits, targets, self.config.label_smoothing, self.class_weights)

    @staticmethod
    def build_metrics(description: ImageDescription) -> dict[str, Metric]:
        classes, count = description.classes, len(description.classes)
        if classes.scale:
            errors = {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
            return errors | {"spearman": quietly(SpearmanCorrCoef)}
        if classes.multilabel:
            f1 = {"macro_f1": MacroF1(count), "micro_f1": MultilabelF1Score(count, average="micro")}
            return {"accuracy": MultilabelExactMatch(count), **f1}
        metrics: dict[str, Metric] = {
            "accuracy": MulticlassAccuracy(count, average="micro"),
            "macro_f1": MacroF1(count),
        }
        if has_top_k(classes):
            metrics[TOP_K_ACCURACY] = MulticlassAccuracy(count, top_k=TOP_K, average="micro")
        return metrics

    @property
    def class_weights(self) -> Tensor | None:
        return self.description.classes.balanced_weights if self.config.class_weights == "balanced" else None

    def tokens_in(self, batch: Batch) -> int:
        # A network of the user's need not have the built-in embedding.
        embeddings = (part.visibility for part in self.network.modules() if isinstance(part, ImageEmbedding))
        return len(batch["inputs"]) * next((math.prod(own.grid or ()) + own.global_tokens for own in embeddings), 0)

    def description_of(self, data: Any) -> ImageDescription:
        changes = getattr(getattr(data, "options", None), "augmentation", None)
        return replace(data.description, trained_with_flips=changes.flip) if changes else data.description
