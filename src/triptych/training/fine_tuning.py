"""`model.pretrained`: the settings that it decides, fitting its weights to a new run, and which of them train."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from triptych.core.config import MAX_LAYERS, CoreConfig
from triptych.core.convolution import ShortConvolution
from triptych.errors import InputError, listing, require
from triptych.models.loading import open_model
from triptych.storage.config_files import flatten, read_config
from triptych.storage.model_folder import StoredModel
from triptych.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

# These leave a model's function as it was trained, or are a deliberate change that no weight stands in the way of.
_THE_RUNS_OWN = ("core.dropout", "core.attention_dropout", "core.stochastic_depth", "core.backend")
_MAY_CHANGE = (
    *("core.window", "core.rotary_base", "core.yarn_", "core.score_cap", "core.attention.", "core.feedforward_layer."),
    *("core.attention_sinks", "core.mixer", "core.rotary_scaling", "network.", "pooling", "search."),
    "separate_documents",
)
_OFF: tuple[Any, ...] = (None, False, {}, "softmax", "yarn")
# These bring weights of their own. A preset's value gives way to the model's, and a flag may turn them on.
_ADDITIONS = {"short_convolution": r"self_attention\.convolution\.", "gated_output": r"sublayer\.gate\."}


def open_origin(name: str, task: str, run: RunFolder | None = None, *, trust_code: bool = True) -> StoredModel:
    """Opens the model to start from. A resumed run has its own copy, which holds weights only under LoRA."""
    is_resumed = run and run.last_checkpoint.is_file() and run.config.is_file()
    stored = flatten(read_config(run.config)) if run and is_resumed else {}
    if run and stored.get("model.pretrained") == name:
        try:
            copy = open_model(run.origin, task, trust_code=trust_code)
            if not stored.get("model.lora.rank"):
                return replace(copy, read_weights=None)
            assert copy.read_weights is not None
            copy.read_weights()  # This checks them.
            return copy
        except InputError as damage:
            try:
                original = open_model(name, task, trust_code=trust_code)
            except InputError as error:
                raise InputError(f"{damage} Its original cannot stand in: {error}") from error
            if run.origin.exists():
                logger.warning(f"{damage} {name} stands in for it.")
            return original
    return open_model(name, task, trust_code=trust_code)


def inherited_settings(origin: StoredModel, data: Any) -> dict[str, Any]:
    """Gives the settings that a run takes from its origin. `data` is the run's data section so far."""
    model, description = asdict(origin.config), origin.description
    for key in _THE_RUNS_OWN:
        del model["core"][key.removeprefix("core.")]
    for section in (model, model["core"]):
        for key, value in list(section.items()):
            is_off = f"core.{key}".startswith(_MAY_CHANGE) and section is not model and value in _OFF
            if is_off or (isinstance(value, dict) and value.get("source", "") is None):
                del section[key]
    return {"model": model, "data": description.inherited_options(data)}


def check_origin(name: str, origin: StoredModel, model: Any, data: Any) -> None:
    """Refuses settings that differ from the origin's. Another number of heads would fit its weights, and ruin them."""
    ours = flatten(asdict(model))
    for key, theirs in flatten(asdict(origin.config)).items():
        require(
            key.startswith(_THE_RUNS_OWN) or may_change(key, theirs) or ours[key] == theirs,
            f"model.{key} is {ours.get(key)}, but {name} was trained with {theirs}: leave it out of the settings.",
        )
    if origin.tokenizer and origin.config.core.positions == "learned":
        longest = origin.description.longest
        if data.max_length > longest:
            raise InputError(f"data.max_length is {data.max_length}, and {name} reads at most {longest}.")


def may_change(key: str, trained: Any) -> bool:
    """Whether a setting under `model`, with which a model was `trained`, can take another value."""
    return key.startswith(_MAY_CHANGE) or (key.removeprefix("core.") in _ADDITIONS and not trained)


def new_parts(trained: CoreConfig, core: CoreConfig) -> list[str]:
    """Gives patterns for the names of weights that `core` brings into a model, or that it puts to another use."""

    def mixer(config: CoreConfig, layer: int) -> object:
        entry = config.mixers[layer % len(config.mixers)]
        return entry.sha256 or entry.source, entry.source != "softmax" and config.mixer_args

    # A translator's decoder may have more layers than the core.
    layers = "|".join(str(layer) for layer in range(MAX_LAYERS) if mixer(trained, layer) != mixer(core, layer))
    added = [pattern for name, pattern in _ADDITIONS.items() if getattr(core, name) and not getattr(trained, name)]
    return added + [rf"\bblocks\.({layers})\.self_attention\.sublayer\."] * bool(layers)


def may_be_new(name: str, parts: Sequence[str] = ()) -> bool:
    """Whether a weight need not be pretrained: that of a head, a user's attention, an adapter or the new `parts`."""
    is_usual = name.startswith(("head.", "pool.")) or ".step." in name or ".lora." in name
    return is_usual or any(re.search(part, name) for part in parts)


def fitting_weights(
    name: str, weights: dict[str, Tensor], fresh: dict[str, Tensor], parts: Sequence[str], *, may_grow: bool
) -> dict[str, Tensor]:
    """Selects the pretrained `weights` that go into a new network, whose state is `fresh`.

    The network `may_grow` if it is the user's. Its new `parts` take over whatever has the same name and shape.
    """
    unused = [weight for weight in weights if weight not in fresh and not may_be_new(weight, parts)]
    require(not unused, f"With these settings, weights of {name} would be left unused: {listing(unused, 4)}.")
    missing = [weight for weight in fresh if weight not in weights and not may_be_new(weight, parts)]
    require(may_grow or not missing, f"These settings need weights that {name} lacks: {listing(missing, 4)}.")
    fitting = {}
    for weight in fresh.keys() & weights.keys():
        have, need = tuple(weights[weight].shape), tuple(fresh[weight].shape)
        if have == need:
            fitting[weight] = weights[weight]
        elif not any(re.search(part, weight) for part in parts):
            raise InputError(f"The weight {weight} has the shape {have} in {name}, and these settings need {need}.")
    return fitting


def passing_convolutions(network: nn.Module, pretrained: Collection[str]) -> dict[str, Tensor]:
    """Starts a new convolution as the identity if its mixer has `pretrained` values, which a random one scrambles."""
    weights = {}
    for name, part in network.named_modules():
        is_new = isinstance(part, ShortConvolution) and f"{name}.weight" not in pretrained
        if is_new and name.endswith(".self_attention.convolution"):  # This one's output is added to its input.
            weights[f"{name}.weight"] = torch.zeros_like(part.weight)
        elif is_new and f"{name.rpartition('.')[0]}.value.weight" in pretrained:
            weights[f"{name}.weight"] = part.identity()
    return weights


def depths(network: nn.Module) -> dict[str, int]:
    """Gives each weight's depth: 0 in the embedding, i + 1 in block i, and one more than the deepest block above."""
    blocks = {name: re.search(r"\bblocks\.(\d+)\.", name) for name, _ in network.named_parameters()}
    top = max((int(block[1]) for block in blocks.values() if block), default=0) + 2
    return {
        name: int(block[1]) + 1 if block else 0 if re.search(r"\bembedding[._]", name) else top
        for name, block in blocks.items()
    }


def freeze(network: nn.Module, layers: int | Literal["all"] | None, parts: Sequence[str] = ()) -> None:
    """Holds the input adapter and the lowest `layers` blocks still or, with "all", everything but what may be new."""
    if layers is None:
        return
    depth = depths(network)
    blocks = max(depth[name] for name in depth if "blocks." in name)
    require(layers == "all" or 0 <= layers <= blocks, f"model.frozen_layers must be from 0 to {blocks}, or all.")
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(may_be_new(name, parts) or (layers != "all" and depth[name] > layers))
    require(
        any(parameter.requires_grad for parameter in network.parameters()),
        f"model.frozen_layers {layers} leaves nothing to train, since this model has no head: freeze fewer.",
    )
