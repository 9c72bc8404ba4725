"""Settings that do not fit the data, the model or each other, and attention that would give a false score."""

import json
import logging
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from triptych._support import atomic
from triptych.core import Mixer, Stack
from triptych.core.mixers import MIXERS, args_for, find_mixer
from triptych.data.loader import Batch, PlannedData
from triptych.errors import InputError, require
from triptych.registry import code_in
from triptych.storage.run_folder import RunFolder
from triptych.testing.checker import broken_invariants
from triptych.testing.invariants import CAUSALITY, CAUSALITY_IN_BF16, Violation
from triptych.testing.leaks import SHORT, batch_leak, network_leaks, own_randomness
from triptych.training.module import TaskModule
from triptych.training.optimizer import build_optimizer
from triptych.training.run_length import limited_batches, total_steps

logger = logging.getLogger(__name__)

_BATCHES_SAMPLED = 200

Findings = dict[str, Any]
"""`leaks` and `broken_invariants`, as lists of sentences, and `allow_leak`."""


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
        count = sum(len(member.evaluation_shards(split, 0, trainer.world_size)) for member in data.members.values())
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
    users = _users(network)
    require(
        users or not attention.source,
        "model.core.attention.kinds and .layers match no layer of this model, so nothing would change.",
    )
    for layer in (attention.source and attention.layers) or []:
        if not any(user.layer == layer for user in users):
            raise InputError(f"model.core.attention.layers: there is no layer {layer}.")
    # This refuses a class that returns the wrong thing. What else it finds is said when training starts.
    _broken_invariants(module, network, min(SHORT, _length(module)))


def _warn_of_blind_class_token(module: TaskModule[Any, Any], network: nn.Module) -> None:
    is_unmixed = {entry.source for entry in module.config.core.mixers} == {"none"}
    if is_unmixed and any(getattr(part, "has_cls", False) for part in network.modules()):
        logger.warning("Under the mixer none, a class token sees no input: set --model.pooling mean.")


def check_before_training(
    trainer: Trainer, module: TaskModule[Any, Any], data: PlannedData, folder: RunFolder
) -> Findings:
    """Checks a user's class, and tests a copy of the new network for leaks."""
    folder.leak.unlink(missing_ok=True)
    network, attention = module.seeded_network(), module.config.core.attention
    _warn_of_blind_class_token(module, network)
    failures = _broken_invariants(module, network, _length(module))
    leaking = (CAUSALITY, CAUSALITY_IN_BF16) if "bf16" in trainer.precision else (CAUSALITY,)
    leaks = [f"{name} breaks {violation}" for name, violation in failures if violation.invariant in leaking]
    others = [f"{name} breaks {violation}" for name, violation in failures if violation.invariant not in leaking]
    # Only a warning: the class may break one on purpose, or need a GPU, which the check does not use.
    for failure in others:
        logger.warning(f"{failure}. Its scores may not mean what they seem to.")
    found = network_leaks(network, _length(module), trainer.strategy.root_device)
    found = found or _batch_leaks(trainer, module, data, {task: network.get_submodule(task) for task in module.members})
    findings = {"allow_leak": attention.allow_leak, "leaks": [], "broken_invariants": others}
    return _with_leaks(findings, leaks + [f"before training, {leak}" for leak in found], folder)


def check_after_training(
    trainer: Trainer,
    module: TaskModule[Any, Any],
    data: PlannedData,
    folder: RunFolder,
    findings: Findings,
    last: dict[str, nn.Module],
) -> Findings:
    """Tests the saved model, and the `last` networks of training, whose attributes may have changed on the way."""
    parts, device = module.scoring.saved_predictors.values(), trainer.strategy.root_device
    found = [leak for part in parts for leak in network_leaks(part.network, _length(module), device)]
    found = found or _batch_leaks(trainer, module, data, last)
    return _with_leaks(findings, [f"after training, {leak}" for leak in found], folder)


def check_changed_model(module: TaskModule[Any, Any]) -> None:
    """Checks a trained model that has been given code of the user's, before it is scored."""
    check_plugins(module)
    leaks = network_leaks(module.network, _length(module), module.device)
    for name, violation in _broken_invariants(module, module.network, _length(module)):
        if violation.invariant == CAUSALITY:
            leaks.append(f"{name} breaks {violation}")
        else:
            logger.warning(f"{name} breaks {violation}. Its scores may not mean what they seem to.")
    if leaks:
        message = f"The model leaks the future, so its scores measure no prediction: {leaks[0]}."
        require(
            module.config.core.attention.allow_leak,
            f"{message} Mend it, or set --model.core.attention.allow_leak true.",
        )
        logger.warning(message)


def _batch_leaks(
    trainer: Trainer, module: TaskModule[Any, Any], data: PlannedData, networks: dict[str, nn.Module]
) -> list[str]:
    """Tests each task's network on its first batch. The built-in networks have tests of their own."""
    device, leaks = trainer.strategy.root_device, list[str]()
    precision = {"bf16": torch.bfloat16, "16": torch.float16}.get(trainer.precision.partition("-")[0], torch.float32)
    if not code_in(module.spec.stored | {"model": asdict(module.config)}):
        return leaks
    for task, network in networks.items():
        if key := (member := module.members[task]).causal_key:
            shard = next(data.members[task].plan.shards(data.seed, 0, rank=0, ranks=trainer.world_size))
            with own_randomness():
                batch = move_data_to_device(data.members[task].collate(shard.rows), device)
            outputs = partial(_causal_outputs, member, network.to(device), batch)
            leaks += filter(None, [batch_leak(network, outputs, batch[key], precision)])
    return leaks


def _causal_outputs(member: TaskModule[Any, Any], network: nn.Module, batch: Batch, tokens: Tensor) -> Tensor:
    return member.causal_outputs(network, batch | {str(member.causal_key): tokens})


def _with_leaks(findings: Findings, leaks: list[str], folder: RunFolder) -> Findings:
    findings = findings | {"leaks": findings["leaks"] + leaks}
    if leaks:
        message = f"The model leaks the future, so its scores measure no prediction: {leaks[0]}."
        if not findings["allow_leak"]:
            atomic.write_text(folder.leak, json.dumps(findings, indent=2) + "\n")
            raise InputError(f"{message} Mend it or, if the leak is meant, set --model.core.attention.allow_leak true.")
        logger.warning(message)
    return findings


def _users(network: nn.Module) -> list[Mixer]:
    """Finds the layers that have the user's step."""
    return [part for part in network.modules() if isinstance(part, Mixer) and getattr(part, "has_own_step", False)]


def _broken_invariants(module: TaskModule[Any, Any], network: nn.Module, length: int) -> list[tuple[str, Violation]]:
    """Checks the user's step and mixers, and gives each failure with the name of its class."""
    core = module.config.core
    checked: list[tuple[Any, dict[str, Any], list[Any]]] = []
    if core.attention.source:
        checked.append((core.attention.find(), core.attention.args, _users(network)))
    for mixer in dict.fromkeys(find_mixer(entry) for entry in core.mixers if entry.source not in MIXERS):
        checked.append((mixer, args_for(mixer, core), [part for part in network.modules() if type(part) is mixer]))
    return [
        (found.__name__, failure)
        for found, args, users in checked
        if users
        for failure in broken_invariants(found, args, core, {user.kind for user in users}, length=length)
    ]


def _length(module: TaskModule[Any, Any]) -> int:
    """Gives the most tokens in a text of this run."""
    return max(getattr(member.description, "max_length", 0) for member in module.members.values()) or SHORT
