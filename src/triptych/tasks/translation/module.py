"""The LightningModule of a translator. Its metrics are sacrebleu's BLEU and chrF, which `scorer.py` computes."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.nn.token_loss import features_alone, summed_token_loss, without_padding
from triptych.nn.tokens import Head
from triptych.tasks.translation.config import TranslationTaskConfig
from triptych.tasks.translation.model import TranslationDescription
from triptych.tasks.translation.unused import UNUSED_RULES
from triptych.training.module import TaskModule
from triptych.training.task_config import NO_SMOOTHING
from triptych.training.teacher import TokenTeacher


class TranslationModule(TaskModule[TranslationTaskConfig, TranslationDescription]):
    """Learns to write each token of a target from the source and the target's earlier tokens."""

    config_type, plain_settings = TranslationTaskConfig, NO_SMOOTHING
    teacher_type, unused_rules = TokenTeacher, UNUSED_RULES
    batch_keys, causal_key = ("source", "target", "expected"), "target"

    def forward(self, source: Tensor, target: Tensor, head: Head = F.linear) -> Tensor:
        """Takes padded ids, and gives (batch, target tokens, vocabulary) logits of each target token's successor."""
        return self.network(source, target, head)

    def summed_loss(self, batch: Batch) -> Tensor:
        # As the head, the cross-entropy takes a few tokens at a time, and never holds all their logits.
        smoothing = self.config.label_smoothing
        loss = partial(summed_token_loss, targets=batch["expected"], ignored=self.ignored_target, smoothing=smoothing)
        return self(batch["source"], batch["target"], loss)

    @property
    def ignored_target(self) -> int:
        return self.description.control.pad

    def loss_terms(self, batch: Batch) -> Tensor:
        return (batch["expected"] != self.ignored_target).sum()

    def outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return without_padding(self(batch["source"], batch["target"]), batch["expected"], self.ignored_target)

    def causal_outputs(self, network: nn.Module, batch: Batch) -> Tensor:
        return network(batch["source"], batch["target"], features_alone)
