from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from triptych.core import Stack
from triptych.data.module import DataModule
from triptych.errors import require, require_range
from triptych.models.stored import StoredModel
from triptych.pretrained.adaptation import adapt_weights
from triptych.runs.loading import load_predictor
from triptych.runs.predictor import Predictor
from triptych.tasks.base import Task, TrainingConfig
from triptych.training.evaluation import Evaluation
from triptych.training.fine_tuning import freeze

_SAMPLES = 8
_PLENTY_OF_EXAMPLES, _LONGEST_STRETCH = 9000, 10


@dataclass(frozen=True, kw_only=True)
class TaskConfig(TrainingConfig):
    label_smoothing: float = 0.1
    """Share of the target's probability that is spread over all classes or tokens."""
    pretrained: str | None = None
    """Start from these weights: a Hugging Face id or folder, or an earlier run. It decides the architecture."""
    frozen_layers: int | Literal["all"] | None = None
    """Keep the pretrained embeddings and this many lowest blocks as they are. With all, only the head trains."""


class SingleTask(Task):
    """One model on one data set. A subclass names its types, and adds `summed_loss`, `evaluate_batch` and `score`."""

    predictor_type: ClassVar[type[Predictor]]
    data_type: ClassVar[type[DataModule[Any]]]
    data: DataModule[Any]
    epochs_on_plenty: ClassVar[int] = 6

    def __init__(self, config: Any, data: DataModule[Any], origin: StoredModel | None = None) -> None:
        """`origin` is the model that `config.pretrained` names."""
        super().__init__(config, data)
        self.origin = origin
        require_range(config, "model.", "label_smoothing", low=0, high=1)
        require(origin or config.frozen_layers is None, "model.frozen_layers needs model.pretrained.")

    @property
    def default_epochs(self) -> int:
        """A small data set has few steps in an epoch, so it gets more of them."""
        stretch = (_PLENTY_OF_EXAMPLES / len(self.data.plan.rows)) ** 0.5
        return round(self.epochs_on_plenty * min(max(1, stretch), _LONGEST_STRETCH))

    def build_network(self, encoder: Stack | None = None) -> nn.Module:
        network = self.predictor_type.network_type(self.config, self.data.description, encoder)
        freeze(network, self.config.frozen_layers)
        return network

    def starting_weights(self, network: nn.Module) -> dict[str, Tensor] | None:
        if self.origin is None:
            return None
        return adapt_weights(self.config.pretrained, self.origin, network.state_dict(), self.data.description)

    def predictor_for(self, network: nn.Module) -> Predictor:
        return self.predictor_type(network, self.config, self.data.description, self.data.tokenizer)

    def load_predictor(self, folder: Path, device: torch.device) -> Predictor:
        return load_predictor(folder, device, trust_code=True)  # This run has just written it.

    def calibrate(self, predictor: Predictor, evaluation: Evaluation) -> None:
        predictor.temperature = evaluation.temperature


def sample_positions(count: int) -> np.ndarray:
    """A few positions spread over a split, which may be sorted by class."""
    return np.unique(np.linspace(0, count - 1, _SAMPLES).astype(int))
