"""Equal starting weights for the variants of a study.

A network draws its weights from one random stream, so one more weight shifts all that follow. A variant therefore
copies each weight from the first variant that has it, and outside a study nothing changes.
"""

import json
import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triptych.errors import InputError, require
from triptych.registry import TaskSpec, find_task
from triptych.runs.config import Config, default_settings, parse_config
from triptych.storage.config_files import PLUGIN_SECTIONS, StoredSettings, flatten
from triptych.training.module import TaskModule

_OWN_STREAM = ("attention", "feedforward_layer", "mixer", "mixer_args", "mixer_sha256")
"""The layers that these settings of the core bring draw from random streams of their own."""
_NEVER_VARIED = re.compile(rf".*\.({'|'.join(PLUGIN_SECTIONS)})\..*|model\.(pretrained|start_like|core\.mixer.*)")
"""An entry of `model.start_like` must not be able to import code."""


def differences(other: dict[str, Any], settings: dict[str, Any]) -> str:
    """The entry of `model.start_like` that gives a run with `settings` the starting weights of the `other` run."""
    own, varied = flatten(settings), _variable(find_task(settings["task"], settings["task_sha256"]))
    return json.dumps({key: value for key, value in flatten(other).items() if key in varied and value != own.get(key)})


def shared_start(config: Config, module: TaskModule[Any, Any]) -> dict[str, Tensor]:
    """The weights that `module` copies: those with the same name, shape and distribution in another variant."""
    if not module.config.start_like:
        return {}
    unmatched, shared = _same_draws(_variant(config, "{}")), {}
    own = module.network.state_dict()
    for prefix, part in module.network.named_modules():
        # A user's layer sets up its own weights, though they may have the names of the built-in ones.
        if ".sublayer" in prefix and not type(part).__module__.startswith("triptych."):
            for name, _ in part.named_parameters(prefix, recurse=False):
                own.pop(name, None)
    for entry in module.config.start_like:
        other = _variant(config, entry)
        weights = other.network.state_dict()
        for name, draws in _same_draws(other).items():
            if name in unmatched and torch.equal(draws, unmatched[name]):
                shared[name] = weights[name]
                del unmatched[name]
    return {name: weight for name, weight in shared.items() if name in own and own[name].shape == weight.shape}


class _Reseeding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.manual_seed(0)
        return func(*args, **(kwargs or {}))


def _same_draws(module: TaskModule[Any, Any]) -> dict[str, Tensor]:
    """Weights that each come from the start of the stream, so they differ only if a setting changes their start."""
    with _Reseeding():
        return module.seeded_network().state_dict()


def _variable(spec: TaskSpec) -> set[str]:
    keys = flatten(default_settings(spec))
    return {key for key in keys if key.startswith(("model.", "data.")) and not _NEVER_VARIED.fullmatch(key)}


def _variant(config: Config, entry: str) -> TaskModule[Any, Any]:
    """The module with the entry's settings, and with the built-in layers."""
    refusal = f"model.start_like takes JSON objects of model and data settings, as ablate writes them, not {entry!r}."
    try:
        changes = dict(json.loads(entry))
    except (TypeError, ValueError) as error:
        raise InputError(refusal) from error
    require(changes.keys() <= _variable(config.spec), refusal)
    settings = json.loads(json.dumps(config.settings))
    for name in _OWN_STREAM:
        del settings["model"]["core"][name]
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = settings
        for part in sections:
            section = section[part]
        section[name] = value
    variant = parse_config([StoredSettings(settings)])
    return variant.build_module(variant.build_data())
