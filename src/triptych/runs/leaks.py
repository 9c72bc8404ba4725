"""When a model is tested for attention that sees the future, and what follows if it does."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from triptych._support import atomic
from triptych.core import CoreConfig, Mixer
from triptych.core.mixers import MIXERS, args_for, find_mixer
from triptych.data.loader import Batch, PlannedData
from triptych.errors import require
from triptych.registry import code_in
from triptych.runs.trainer import dtype_of
from triptych.storage.run_folder import RunFolder
from triptych.testing.checker import broken_invariants
from triptych.testing.invariants import CAUSALITY, CAUSALITY_IN_BF16, Violation
from triptych.testing.leaks import SHORT, batch_leak, network_leaks, own_randomness
from triptych.training.module import TaskModule

logger = logging.getLogger(__name__)

Findings = dict[str, Any]
"""`leaks` and `broken_invariants`, as lists of sentences, and `allow_leak`."""


def describe_leaks(leaks: Sequence[str]) -> str:
    return f"The model leaks the future, so its scores measure no prediction: {leaks[0]}."


def judge_leaks(leaks: Sequence[str], core: CoreConfig) -> None:
    """Refuses a model that leaks, or warns of it if the leak is allowed."""
    if leaks:
        way_out = "Mend it or, if the leak is meant, set --model.core.attention.allow_leak true."
        require(core.attention.allow_leak, f"{describe_leaks(leaks)} {way_out}")
        logger.warning(describe_leaks(leaks))


def check_before_training(
    trainer: Trainer, module: TaskModule[Any, Any], data: PlannedData, folder: RunFolder
) -> Findings:
    """Checks a user's class, and tests a copy of the new network for leaks."""
    folder.leak.unlink(missing_ok=True)
    network, core = module.seeded_network(), module.config.core
    leaks, others = _check_classes(module, network, in_bf16="bf16" in trainer.precision)
    found = network_leaks(network, longest_text(module), trainer.strategy.root_device)
    found = found or _batch_leaks(trainer, module, data, network)
    findings = {"allow_leak": core.attention.allow_leak, "leaks": [], "broken_invariants": others}
    return _with_leaks(findings, leaks + [f"before training, {leak}" for leak in found], core, folder)


def check_after_training(
    trainer: Trainer,
    module: TaskModule[Any, Any],
    data: PlannedData,
    folder: RunFolder,
    findings: Findings,
    last: nn.Module | None,
) -> Findings:
    """Tests the saved model, and the `last` network of training, whose attributes may have changed on the way."""
    saved, device = [part.scoring.saved for part in module.parts], trainer.strategy.root_device
    found = [leak for own in saved if own for leak in network_leaks(own.network, longest_text(module), device)]
    if not found and last is not None:
        found = _batch_leaks(trainer, module, data, last)
    return _with_leaks(findings, [f"after training, {leak}" for leak in found], module.config.core, folder)


def check_changed_model(module: TaskModule[Any, Any]) -> None:
    """Checks a trained model that has been given code of the user's, before it is scored."""
    found = network_leaks(module.network, longest_text(module), module.device)
    judge_leaks(found + _check_classes(module, module.network, in_bf16=False)[0], module.config.core)


def _with_leaks(findings: Findings, leaks: list[str], core: CoreConfig, folder: RunFolder) -> Findings:
    findings = findings | {"leaks": findings["leaks"] + leaks}
    if leaks and not core.attention.allow_leak:
        atomic.write_text(folder.leak, json.dumps(findings, indent=2) + "\n")
    judge_leaks(leaks, core)
    return findings


def _check_classes(module: TaskModule[Any, Any], network: nn.Module, *, in_bf16: bool) -> tuple[list[str], list[str]]:
    """Returns the leaks in the user's step and mixers, and then their other failures, of which it warns."""
    leaking = (CAUSALITY, CAUSALITY_IN_BF16) if in_bf16 else (CAUSALITY,)
    failures = violations(module, network, longest_text(module))
    leaks = [f"{name} breaks {violation}" for name, violation in failures if violation.invariant in leaking]
    others = [f"{name} {failure.verb} {failure}" for name, failure in failures if failure.invariant not in leaking]
    for failure in others:  # The class may break one on purpose.
        logger.warning(f"{failure}. Its scores may not mean what they seem to.")
    return leaks, others


def _batch_leaks(trainer: Trainer, module: TaskModule[Any, Any], data: PlannedData, networks: nn.Module) -> list[str]:
    """Tests a causal network on its first batch. The built-in networks have tests of their own."""
    device, leaks = trainer.strategy.root_device, list[str]()
    precision = dtype_of(trainer) if "16" in trainer.precision else torch.float32
    if not code_in(module.spec.stored | {"model": asdict(module.config)}):
        return leaks
    for part, own in zip(module.parts, data.parts, strict=True):
        if key := part.causal_key:
            shard = next(own.plan.shards(data.seed, 0, rank=0, ranks=trainer.world_size))
            with own_randomness():
                batch = move_data_to_device(own.collate(shard.rows), device)
            network = networks.get_submodule(part.part_name).to(device)
            leaks += filter(None, [batch_leak(network, partial(_outputs, part, network, batch), batch[key], precision)])
    return leaks


def _outputs(module: TaskModule[Any, Any], network: nn.Module, batch: Batch, tokens: Tensor) -> Tensor:
    return module.causal_outputs(network, batch | {str(module.causal_key): tokens})


def own_step_layers(network: nn.Module) -> list[Mixer]:
    """Finds the layers that have the user's step."""
    return [part for part in network.modules() if isinstance(part, Mixer) and getattr(part, "has_own_step", False)]


def violations(module: TaskModule[Any, Any], network: nn.Module, length: int) -> list[tuple[str, Violation]]:
    """Checks the user's step and mixers, and gives each failure with the name of its class."""
    core = module.config.core
    checked: list[tuple[Any, dict[str, Any], list[Any]]] = []
    if core.attention.source:
        checked.append((core.attention.find(), core.attention.args, own_step_layers(network)))
    for mixer in dict.fromkeys(find_mixer(entry) for entry in core.mixers if entry.source not in MIXERS):
        checked.append((mixer, args_for(mixer, core), [part for part in network.modules() if type(part) is mixer]))
    return [
        (found.__name__, failure)
        for found, args, users in checked
        if users
        for failure in broken_invariants(found, args, core, {user.kind for user in users}, length=length)
    ]


def longest_text(module: TaskModule[Any, Any]) -> int:
    """Gives the most tokens in a text of this run."""
    return max(getattr(part.description, "max_length", 0) for part in module.parts) or SHORT
