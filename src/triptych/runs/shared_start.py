"""Equal starting weights for the variants of a study.

A network draws its weights from one random stream, so one more weight shifts all that follow. A variant therefore
copies each weight from the first variant that has it, built with softmax and the built-in feed-forward layer. What
only its own mixer or feed-forward layer has comes from a separate stream. Outside a study nothing changes.
"""

import copy
import json
import re
from functools import reduce
from operator import getitem
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triptych._support.seeds import seeded_rng
from triptych.core import Block, CoreConfig, Stack
from triptych.core.mixers import build_mixer
from triptych.core.parts import Linear, own_random_stream
from triptych.core.stack import build_feedforward, initialise_linear_layers
from triptych.errors import InputError, require
from triptych.registry import TaskSpec, find_task
from triptych.runs.config import Config, parse_config
from triptych.runs.parser import default_settings
from triptych.storage.config_files import PLUGIN_SECTIONS, StoredSettings, flatten
from triptych.training.module import TaskModule

NO_DIFFERENCES = "{}"
"""This entry of `model.start_like` stands for the run's own settings, with the built-in layers."""
_LAYER_SETTINGS = ("attention", "feedforward_layer", "mixer", "mixer_args", "mixer_sha256")
"""These settings of the core put other layers in the place of the built-in ones."""
_NEVER_VARIED = re.compile(rf".*\.({'|'.join(PLUGIN_SECTIONS)})\..*|model\.(pretrained|start_like|core\.mixer.*)")
"""An entry of `model.start_like` must not be able to import code."""


def differences(other: dict[str, Any], settings: dict[str, Any]) -> str:
    """Writes the entry of `model.start_like` that gives a run with `settings` the start of the `other` run."""
    own, varied = flatten(settings), _variable_keys(find_task(settings["task"], settings["task_sha256"]))
    return json.dumps({key: value for key, value in flatten(other).items() if key in varied and value != own.get(key)})


def has_other_layers(core: CoreConfig) -> bool:
    """Tells whether the blocks have a mixer other than softmax, or a user's feed-forward layer."""
    return core.mixer != "softmax" or core.feedforward_layer.source is not None


def shared_start(config: Config, module: TaskModule[Any, Any]) -> dict[str, Tensor]:
    """Returns the weights that `module` must load to start as the variants in `model.start_like` do."""
    if not module.config.start_like:
        return {}
    current, fresh = module.network.state_dict(), module.seeded_network().state_dict()
    # A weight that differs from a fresh draw was loaded from a pretrained model, and stays.
    shapes = {name: weight.shape for name, weight in current.items() if weight.equal(fresh[name])}
    candidates = [*_separate_draws(config, module).items(), *_copied_weights(config, module).items()]
    return {name: weight for name, weight in candidates if shapes.get(name) == weight.shape}


def _copied_weights(config: Config, module: TaskModule[Any, Any]) -> dict[str, Tensor]:
    """Takes each weight from the first variant that draws it from the same distribution, or else from this one."""
    plain = _plain_variant(config, NO_DIFFERENCES)
    copied, unmatched = plain.network.state_dict(), _same_draws(plain)
    for entry in module.config.start_like or []:
        other = plain if entry == NO_DIFFERENCES else _plain_variant(config, entry)
        weights = other.network.state_dict()
        for name, draws in _same_draws(other).items():
            if name in unmatched and torch.equal(draws, unmatched[name]):
                copied[name] = weights[name]
                del unmatched[name]
    for prefix, part in module.network.named_modules():
        # A user's layer initialises its own weights, even if they have the names of the built-in ones.
        if ".sublayer" in prefix and not isinstance(part, Linear):
            for name, _ in part.named_parameters(prefix, recurse=False):
                copied.pop(name, None)
    return copied


def _separate_draws(config: Config, module: TaskModule[Any, Any]) -> dict[str, Tensor]:
    """Draws the mixers and feed-forward layers again, each from a stream that no other setting shifts."""
    if config.task_sha256 or any(part.config.network.source for part in module.parts):
        return {}  # A user's network may initialise these layers in its own way.
    weights: dict[str, Tensor] = {}
    for name, stack in module.network.named_modules(remove_duplicate=False):
        if not isinstance(stack, Stack) or not has_other_layers(core := stack.config):
            continue
        for layer, block in enumerate(stack.blocks):
            kind, prefix = cast(Block, block).kind, f"{name}.blocks.{layer}"
            with seeded_rng(module.seed), own_random_stream(f"mixer {kind} {layer}"):
                mixer = build_mixer(core, kind, layer)
                initialise_linear_layers(mixer, core.layers)
            with seeded_rng(module.seed), own_random_stream(f"feed-forward {kind} {layer}"):
                feedforward = build_feedforward(core, layer)
                initialise_linear_layers(feedforward, core.layers)
            weights |= mixer.state_dict(prefix=f"{prefix}.self_attention.sublayer.")
            weights |= feedforward.state_dict(prefix=f"{prefix}.feedforward.sublayer.")
    return weights


class _Reseeding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.manual_seed(0)
        return func(*args, **(kwargs or {}))


def _same_draws(module: TaskModule[Any, Any]) -> dict[str, Tensor]:
    """Draws every weight from the same random state, so two variants differ only where their distributions do."""
    with _Reseeding():
        return module.seeded_network().state_dict()


def _variable_keys(spec: TaskSpec) -> set[str]:
    keys = default_settings(spec)
    return {key for key in keys if key.startswith(("model.", "data.")) and not _NEVER_VARIED.fullmatch(key)}


def _plain_variant(config: Config, entry: str) -> TaskModule[Any, Any]:
    """Builds the module with the entry's settings, and with the built-in layers."""
    refusal = f"model.start_like takes JSON objects of model and data settings, as ablate writes them, not {entry!r}."
    try:
        changes = dict(json.loads(entry))
    except (TypeError, ValueError) as error:
        raise InputError(refusal) from error
    require(changes.keys() <= _variable_keys(config.spec), refusal)
    settings = copy.deepcopy(config.settings)
    for name in _LAYER_SETTINGS:
        del settings["model"]["core"][name]
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, settings)[name] = value
    variant = parse_config([StoredSettings(settings)])
    return variant.build_module(variant.build_data())
