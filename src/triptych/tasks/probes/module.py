"""The LightningModule of a probe. Its metric is the share of right answers at each length."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.nn.token_loss import features_alone, summed_token_loss, without_padding
from triptych.nn.tokens import Head
from triptych.tasks.probes.config import ProbeConfig
from triptych.tasks.probes.predictor import ProbeDescription
from triptych.tasks.probes.problems import NO_ANSWER
from triptych.tasks.probes.unused import UNUSED_RULES
from triptych.training.module import TaskModule
from triptych.training.task_config import NO_SMOOTHING
from triptych.training.teacher import TokenTeacher


class ProbeModule(TaskModule[ProbeConfig, ProbeDescription]):
    """A causal model that learns only from the places that have an answer."""

    config_type, plain_settings, causal_key = ProbeConfig, NO_SMOOTHING, "inputs"
    teacher_type, ignored_target, unused_rules = TokenTeacher, NO_ANSWER, UNUSED_RULES

    def forward(self, tokens: Tensor, head: Head = F.linear) -> Tensor:
        """Takes (batch, tokens) ids, and gives (batch, tokens, vocabulary) logits, or what `head` makes of them."""
        return self.network(tokens, head)

    def summed_loss(self, batch: Batch) -> Tensor:
        # As the head, the cross-entropy takes a few tokens at a time, and never holds all their logits.
        smoothing = self.config.label_smoothing
        loss = partial(summed_token_loss, targets=batch["targets"], ignored=NO_ANSWER, smoothing=smoothing)
        return self(batch["inputs"], loss)

    def loss_terms(self, batch: Batch) -> Tensor:
        return (batch["targets"] != NO_ANSWER).sum()

    def outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return without_padding(self(batch["inputs"]), batch["targets"], NO_ANSWER)

    def causal_outputs(self, network: nn.Module, batch: Batch) -> Tensor:
        return network(batch["inputs"], features_alone)
