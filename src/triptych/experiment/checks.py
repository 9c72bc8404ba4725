"""Settings that are each valid, but do not fit the data, the model or each other."""

import logging
import math

from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from triptych.core import MultiHeadAttention
from triptych.core.custom import find_class
from triptych.errors import require
from triptych.tasks import Task
from triptych.testing import broken_invariants
from triptych.training.trainer import batches_per_epoch, total_steps

logger = logging.getLogger(__name__)


def check_schedule(trainer: Trainer, task: Task) -> None:
    batches, interval = batches_per_epoch(trainer, len(task.data.plan)), trainer.val_check_interval
    require(batches, "trainer.limit_train_batches leaves no batch to train on.")
    require(
        not isinstance(interval, int) or interval <= batches or trainer.check_val_every_n_epoch is None,
        f"trainer.val_check_interval ({interval}) is more than an epoch's {batches} batches: lower it, or count "
        "across epochs with --trainer.check_val_every_n_epoch null.",
    )
    require(
        math.isfinite(total_steps(trainer, len(task.data.plan))) or not task.config.optimizer.needs_total_steps,
        "The schedule needs the run's length: set --trainer.max_epochs, or use --model.optimizer.schedule "
        "inverse_sqrt with --model.optimizer.warmup in steps.",
    )


def check_sharding(trainer: Trainer, task: Task) -> None:
    if isinstance(trainer.strategy, ModelParallelStrategy):
        require(
            task.trains_every_weight_each_step, "FSDP2 cannot serve task joint, whose models share blocks: use ddp."
        )
        require(
            not getattr(task.config, "adversarial_noise", 0),
            "FSDP2 cannot serve model.adversarial_noise, which takes two backward passes: use ddp.",
        )


def check_custom_attention(task: Task, network: nn.Module) -> None:
    attention = task.config.core.attention
    if attention.source is None:
        return
    kind = find_class(attention)
    users = [m for m in network.modules() if isinstance(m, MultiHeadAttention) and isinstance(m.step, kind)]
    require(users, "model.core.attention.kinds and .layers match no layer of this model, so nothing would change.")
    for layer in attention.layers or []:
        require(
            any(user.layer == layer for user in users),
            f"model.core.attention.layers: there is no layer {layer}.",
        )
    # Only a warning: the class may break one on purpose, or need a GPU, which the check does not use.
    for failure in broken_invariants(kind, attention.args, task.config.core, {user.kind for user in users}):
        logger.warning(f"{kind.__name__} breaks {failure}. Its scores may not mean what they seem to.")
