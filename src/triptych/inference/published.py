"""A folder in the Hugging Face layout, and what a family of models must say to read and to write one."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from triptych.data.description import Description
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, listing, require
from triptych.inference.storage import StoredModel
from triptych.inference.weights import WEIGHT_FILES, Reading, Weights, weight_files
from triptych.nn.config import ModelConfig
from triptych.registry import TaskSpec, built_in_tasks

logger = logging.getLogger(__name__)

DRAFT = "the export"
"""The name of a model that is read back to check an export."""
PROCESSOR_FILE = "preprocessor_config.json"
POOLING_FILE, MODULES_FILE = "1_Pooling/config.json", "modules.json"
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def published_activation(ours: str, names: Mapping[str, str] = ACTIVATIONS) -> str:
    """One that a family lacks becomes another, so that reading the export back finds the difference."""
    return next((theirs for theirs, own in names.items() if own == ours), next(iter(names)))


@dataclass(frozen=True)
class Published:
    name: str
    """As the user gave it."""
    folder: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read("config.json")

    def read(self, file: str) -> Any:
        """A JSON file's content, or nothing if there is no such file."""
        path = self.folder / file
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"{self.name} is damaged: {file} is not valid JSON.") from error

    def require_options(self, supported: Mapping[str, Any], file: str = "config.json") -> None:
        """Refuses any other value of these options, each of which would change the output."""
        options = self.read(file)
        for option, value in supported.items():
            require(
                options.get(option) in (None, value),
                f"{self.name}: {file} sets {option} to {options.get(option)!r}, which Triptych cannot reproduce.",
            )

    def activation(self, option: str, default: str, names: Mapping[str, str] = ACTIVATIONS) -> Any:
        name = self.config.get(option, default)
        require(name in names, f"{self.name}: its {option} {name!r} is not among {listing(names)}.")
        return names[name]

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("Classification") for name in self.config.get("architectures") or [])

    def pooling(self, default: Literal["mean", "cls"] = "cls") -> Literal["mean", "cls"]:
        """A sentence-transformers model says how it was trained to be read."""
        if self.is_classifier:
            return default
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in self.read(MODULES_FILE)}
        if left_out := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
            logger.warning(f"{self.name}: {listing(left_out)} of {MODULES_FILE} is left out, so its vectors differ.")
        file = f"{modules['Pooling']}/config.json" if "Pooling" in modules else POOLING_FILE
        if not (options := self.read(file)):
            require("Pooling" not in modules, f"{self.name} has no {file}, which says how to pool its tokens.")
            return default
        # Older versions have a flag for each mode.
        flags = [re.sub("^pooling_mode_|_tokens?$", "", k) for k, on in options.items() if "_mode_" in k and on]
        modes = options.get("pooling_mode") or flags or "mean"
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        require(mode in ("mean", "cls"), f"{self.name}: {file} asks for {mode} pooling, and Triptych has mean and cls.")
        return "mean" if mode == "mean" else "cls"


@dataclass
class Draft:
    """A model on its way to a family's layout. Every change to it must keep its outputs."""

    config: Any
    description: Any
    tokenizer: Any
    weights: dict[str, Tensor]
    temperature: float
    files: dict[str, Any] = field(default_factory=dict)
    """By name: bytes, or the content of a JSON file."""
    caveats: list[str] = field(default_factory=list)
    """Sentences on what a user of the export must know."""

    def change(self, **settings: Any) -> None:
        self.config = replace(self.config, **settings)

    def change_core(self, **settings: Any) -> None:
        self.change(core=replace(self.config.core, **settings))


@dataclass(frozen=True)
class Family:
    architectures: Sequence[str]
    """An export is of the last."""
    supported: Mapping[str, Any]
    """Options of config.json, each with the only value that the core reproduces."""
    describe: Callable[[Published], tuple[ModelConfig, Description, Tokenizer | None]]
    """Gives the model's config, its description and its tokenizer."""
    convert: Callable[[Weights, Any, Any], None]
    """Links the weights to their names here, given that config and description."""
    publish: Callable[[Draft], dict[str, Any]] | None = None
    """Brings a draft into the family's form, adds its files, and gives its options for config.json."""
    backbone: str = ""
    """The prefix of its weights in a model with a head."""


_IN_EVERY_FAMILY: dict[str, object] = {"pruned_heads": {}, "quantization_config": None, "auto_map": None}


def family_of(model: Published) -> tuple[TaskSpec, Family]:
    """It reads config.json alone, so a model can be refused before its weights are downloaded."""
    kind = model.config.get("model_type")
    specs = {name: spec for spec in built_in_tasks() for name in spec.families}
    require(kind in specs, f"{model.name} is of the model_type {kind!r}, and Triptych reads {listing(sorted(specs))}.")
    family = specs[str(kind)].family(str(kind))
    for name in model.config.get("architectures") or []:
        require(
            name in family.architectures,
            f"{model.name} is a {name}, and of its family Triptych reads {listing(family.architectures)}.",
        )
    model.require_options({**_IN_EVERY_FAMILY, **family.supported})
    return specs[str(kind)], family


def read_published(model: Published) -> StoredModel:
    spec, family = family_of(model)
    config, description, tokenizer = family.describe(model)
    require(weight_files(model.folder), f"{model.name} has no {WEIGHT_FILES[0]}, or lacks one of its shards.")

    def read_weights() -> dict[str, Tensor]:
        weights = Reading(model.name, model.folder, family.backbone)
        family.convert(weights, config, description)
        return weights.finish()

    return StoredModel(description, tokenizer, spec, config, read_weights, family=model.config["model_type"])
