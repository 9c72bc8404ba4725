"""The LightningModule of a language model: its forward pass, its loss and its metric."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn
from torchmetrics.text import Perplexity

from triptych.data.loader import Batch
from triptych.data.module import DataModule
from triptych.evaluation.scorer import Metric
from triptych.nn.token_loss import features_alone, summed_token_loss, without_padding
from triptych.nn.tokens import Head
from triptych.tasks.language_model.config import LanguageTaskConfig
from triptych.tasks.language_model.model import UNSCORED, LanguageModelDescription
from triptych.tasks.language_model.teacher import LanguageTeacher
from triptych.tasks.language_model.unused import UNUSED_RULES
from triptych.training.module import TaskModule
from triptych.training.task_config import NO_SMOOTHING


class LanguageModule(TaskModule[LanguageTaskConfig, LanguageModelDescription]):
    """Learns to predict each token from those before it."""

    config_type, plain_settings, causal_key = LanguageTaskConfig, NO_SMOOTHING, "inputs"
    teacher_type, ignored_target, unused_rules = LanguageTeacher, UNSCORED, UNUSED_RULES

    def description_of(self, data: Any) -> LanguageModelDescription:
        """Training on shorter windows keeps all of a model's learned positions. A run of format 2 has cut them."""
        is_continued = isinstance(data, DataModule) and data.inherited and data.options.rules > 2
        longest = data.inherited.description.longest if is_continued else 0
        if self.config.core.positions == "learned" and longest > data.description.max_length:
            return replace(data.description, positions=longest)
        return data.description

    def forward(self, tokens: Tensor, head: Head = F.linear) -> Tensor:
        """Takes (batch, tokens) ids, and gives (batch, tokens, vocabulary) logits, or what `head` makes of them."""
        return self.network(tokens, head)

    def summed_loss(self, batch: Batch) -> Tensor:
        # As the head, the cross-entropy takes a few tokens at a time, and never holds all their logits.
        smoothing = self.config.label_smoothing
        loss = partial(summed_token_loss, targets=batch["targets"], ignored=UNSCORED, smoothing=smoothing)
        return self(batch["inputs"], loss)

    @staticmethod
    def build_metrics(description: LanguageModelDescription) -> dict[str, torchmetrics.Metric]:
        return {"perplexity": Perplexity()}

    def loss_terms(self, batch: Batch) -> Tensor:
        return (batch["targets"] != UNSCORED).sum()

    def outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return without_padding(self(batch["inputs"]), batch["targets"], UNSCORED)

    def causal_outputs(self, network: nn.Module, batch: Batch) -> Tensor:
        return network(batch["inputs"], features_alone)

    @property
    def longer_lengths(self) -> dict[str, int]:
        """Gives the lengths of `model.test_longer`, by the name of their metric."""
        factors = [] if self.config.core.positions == "learned" else self.config.test_longer or []
        return {f"loss_{factor}x": factor * self.description.max_length for factor in factors}

    @property
    def metrics(self) -> list[Metric]:
        if not self.longer_lengths:
            return super().metrics
        perplexity, loss = super().metrics
        longer = [replace(loss, name=name, length=(n, "tokens")) for name, n in self.longer_lengths.items()]
        loss = replace(loss, length=(self.description.max_length, "tokens"))
        return [perplexity, loss, *(replace(metric, test_only=True) for metric in longer)]

    def further_test_scores(self, data: Any, rows: Sequence[int]) -> dict[str, float]:
        windows = data.evaluation_examples(np.array(rows)) if self.longer_lengths else []
        return {name: self.scoring.scorer.loss_at(length, windows) for name, length in self.longer_lengths.items()}
