from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.data.documents import DocumentData
from triptych.data.loading import Batch
from triptych.errors import require_range
from triptych.models.document_classifier import DocumentClassifierConfig
from triptych.runs.document_predictor import DocumentPredictor
from triptych.tasks.classification import ClassificationConfig, ClassificationTask


@dataclass(frozen=True, kw_only=True)
class DocumentTaskConfig(ClassificationConfig, DocumentClassifierConfig):
    """A document classifier and its training."""

    adversarial_noise: float = 0.0
    """Train on embeddings that are moved by this share of their norm, such as 0.04, to where the loss rises fastest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "adversarial_noise", low=0, high=1)


class DocumentTask(ClassificationTask):
    config_type = DocumentTaskConfig
    data_type = DocumentData
    predictor_type = DocumentPredictor

    def summed_loss(self, batch: Batch) -> Tensor:
        if not self.config.adversarial_noise:
            return super().summed_loss(batch)
        return self._loss_of(self.network(batch["inputs"], self.worst_noise(batch)), batch)

    def worst_noise(self, batch: Batch) -> Tensor:
        """Miyato et al., 2017. It takes a pass of its own, which leaves the weights' gradients as they are."""
        tokens, table = batch["inputs"], self.network.embedding.tokens.weight
        shape = len(tokens), tokens.shape[1] + self.network.adds_cls, table.shape[1]
        noise = table.new_zeros(shape, requires_grad=True)
        loss = self._loss_of(self.network(tokens, noise), batch)
        with torch.autocast(tokens.device.type, enabled=False):
            (slope,) = torch.autograd.grad(loss, noise)
        return self.config.adversarial_noise * F.normalize(slope.flatten(1), eps=1e-20).view(shape)

    def evaluate_batch(self, predictor: Any, batch: Batch, *, final: bool) -> list[Any]:
        predictor.warn_of_truncation = False  # The data's summary has given the count.
        return super().evaluate_batch(predictor, batch, final=final)
