"""The LightningModule of a document classifier: its forward pass, its loss and its metrics."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, SpearmanCorrCoef
from torchmetrics.classification import MulticlassAccuracy, MultilabelExactMatch, MultilabelF1Score

from triptych.core.auxiliary import collect_auxiliary
from triptych.data.loader import Batch
from triptych.tasks.classification.calibration import ClassifierScoring
from triptych.tasks.classification.config import PLAIN_SETTINGS
from triptych.tasks.classification.losses import binary_cross_entropy, cross_entropy, squared_error
from triptych.tasks.classification.metrics import MacroF1, quietly
from triptych.tasks.classification.teacher import ClassifierTeacher
from triptych.tasks.documents.config import DocumentTaskConfig
from triptych.tasks.documents.model import DocumentClassifier, DocumentDescription
from triptych.tasks.documents.start import DocumentStart
from triptych.tasks.documents.unused import UNUSED_RULES
from triptych.training.module import TaskModule


class DocumentModule(TaskModule[DocumentTaskConfig, DocumentDescription]):
    """Gives a text, or a pair of texts, one class, several classes or a number, as its data has."""

    config_type, start_type, plain_settings = DocumentTaskConfig, DocumentStart, PLAIN_SETTINGS
    teacher_type, scoring_type, unused_rules = ClassifierTeacher, ClassifierScoring, UNUSED_RULES
    network: DocumentClassifier

    def forward(self, tokens: Tensor, *noise: Tensor) -> Tensor:
        """Takes padded (batch, tokens) ids, and gives (batch, classes) logits. `noise` moves the embeddings."""
        return self.network(tokens, *noise)

    def summed_loss(self, batch: Batch) -> Tensor:
        if self.config.adversarial_noise and torch.is_grad_enabled():
            return self.loss_of(self(batch["inputs"], self.worst_noise(batch)), batch["targets"])
        return self.loss_of(*self.outputs_and_targets(batch))

    def loss_of(self, logits: Tensor, targets: Tensor) -> Tensor:
        classes = self.description.classes
        if classes.scale:
            return squared_error(logits, targets)
        loss = binary_cross_entropy if classes.multilabel else cross_entropy
        return loss(logits, targets, self.config.label_smoothing, self.class_weights)

    @staticmethod
    def build_metrics(description: DocumentDescription) -> dict[str, Metric]:
        classes, count = description.classes, len(description.classes)
        if classes.scale:
            errors = {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
            return errors | {"spearman": quietly(SpearmanCorrCoef)}
        if classes.multilabel:
            f1 = {"macro_f1": MacroF1(count), "micro_f1": MultilabelF1Score(count, average="micro")}
            return {"accuracy": MultilabelExactMatch(count), **f1}
        return {"accuracy": MulticlassAccuracy(count, average="micro"), "macro_f1": MacroF1(count)}

    @property
    def class_weights(self) -> Tensor | None:
        return self.description.classes.balanced_weights if self.config.class_weights == "balanced" else None

    def worst_noise(self, batch: Batch) -> Tensor:
        """Finds the noise of Miyato et al. (2017). It takes a pass of its own, which leaves the gradients alone."""
        tokens, table = batch["inputs"], self.network.embedding.tokens.weight
        shape = len(tokens), tokens.shape[1] + self.network.adds_cls, table.shape[1]
        noise = table.new_zeros(shape, requires_grad=True)
        with collect_auxiliary():  # What modules report in this pass is dropped.
            loss = self.loss_of(self(tokens, noise), batch["targets"])
            with torch.autocast(tokens.device.type, enabled=False):
                (slope,) = torch.autograd.grad(loss, noise)
        return self.config.adversarial_noise * F.normalize(slope.flatten(1), eps=1e-20).view(shape)

    @property
    def why_not_sharded(self) -> str | None:
        if self.config.adversarial_noise:
            return "model.adversarial_noise, which takes two backward passes"
        return super().why_not_sharded
