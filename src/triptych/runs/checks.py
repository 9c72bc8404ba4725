"""Settings that do not fit the data, the model or each other."""

import logging
from itertools import islice
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from triptych.core import Stack
from triptych.data.loader import PlannedData
from triptych.errors import InputError, require
from triptych.runs.leaks import longest_text, own_step_layers, violations
from triptych.testing.leaks import SHORT
from triptych.training.module import TaskModule
from triptych.training.optimizer import build_optimizer
from triptych.training.run_length import limited_batches, total_steps

logger = logging.getLogger(__name__)

_BATCHES_SAMPLED = 200


def check_trainer(trainer: Trainer, module: TaskModule[Any, Any], data: PlannedData) -> None:
    batches, interval = limited_batches(len(data.plan), trainer.limit_train_batches), trainer.val_check_interval
    require(batches, "trainer.limit_train_batches leaves no batch to train on.")
    require(
        not isinstance(interval, int) or interval <= batches or trainer.check_val_every_n_epoch is None,
        f"trainer.val_check_interval ({interval}) is more than an epoch's {batches} batches: lower it, or count "
        "across epochs with --trainer.check_val_every_n_epoch null.",
    )
    module.config.optimizer.require_length(total_steps(trainer, batches))
    if module.config.split_batches and (trainer.world_size > 1 or trainer.strategy.root_device.type != "cpu"):
        logger.warning("model.split_batches has no effect: batches are split only on one CPU process.")
    if isinstance(trainer.strategy, ModelParallelStrategy):
        require(not module.why_not_sharded, f"FSDP2 cannot serve {module.why_not_sharded}: use ddp.")
        for name, weight in module.named_parameters():
            require(weight.ndim, f"FSDP2 cannot shard the scalar {name}: give it the shape (1,), or use ddp.")
    _warn_of_idle_ranks(trainer, data)
    # Lightning would only say this once training is over.
    for stage, split in (("val", "validation"), ("test", "test")):
        limit = getattr(trainer, f"limit_{stage}_batches")
        count = len(data.evaluation_shards(split, 0, trainer.world_size))
        require(
            not limit or limit * count >= 1,
            f"A share of {limit} leaves none of the {count} {split} batches: give trainer.limit_{stage}_batches or "
            "overfit_batches as a whole number.",
        )


def _warn_of_idle_ranks(trainer: Trainer, data: PlannedData) -> None:
    if (ranks := trainer.world_size) == 1:
        return
    shards = list(islice(data.plan.shards(data.seed, 0, rank=ranks - 1, ranks=ranks), _BATCHES_SAMPLED))
    idle = sum(not shard.scale for shard in shards)
    # An epoch's last batch, or one of the longest texts, may well be small.
    if idle == len(shards) or idle > max(1, len(shards) // 10):
        logger.warning(
            f"Rank {ranks - 1} has no work in {idle / len(shards):.0%} of the batches, which hold fewer examples than "
            f"the {ranks} devices that share them. Raise the data's batch_size or batch_tokens (and lower "
            "trainer.accumulate_grad_batches to match), or use fewer devices."
        )


def check_plugins(module: TaskModule[Any, Any]) -> None:
    network, core = module.network, module.config.core
    attention = core.attention
    deepest = max((len(m.blocks) for m in network.modules() if isinstance(m, Stack)), default=0)
    if core.feedforward_layer.source and (layers := core.feedforward_layer.layers) is not None:
        fits = layers and set(layers) <= set(range(deepest))
        require(fits, f"model.core.feedforward_layer.layers must be some of 0 to {deepest - 1}, not {layers}.")
    if module.config.optimizer.source:
        build_optimizer(network, module.config.optimizer)
    users = own_step_layers(network)
    require(
        users or not attention.source,
        "model.core.attention.kinds and .layers match no layer of this model, so nothing would change.",
    )
    for layer in (attention.source and attention.layers) or []:
        if not any(user.layer == layer for user in users):
            raise InputError(f"model.core.attention.layers: there is no layer {layer}.")
    # This refuses a class that returns the wrong thing. What else it finds is said when training starts.
    violations(module, network, min(SHORT, longest_text(module)))


def warn_of_blind_class_token(module: TaskModule[Any, Any]) -> None:
    is_unmixed = {entry.source for entry in module.config.core.mixers} == {"none"}
    if is_unmixed and any(getattr(part, "has_cls", False) for part in module.network.modules()):
        logger.warning("Under the mixer none, a class token sees no input: set --model.pooling mean.")
