"""Reads a folder in the Hugging Face layout, and defines what a model family supplies to read and write one."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from triptych.data.description import Description
from triptych.data.tokenizer import Tokenizer
from triptych.errors import DamagedModelError, InputError, listing, require
from triptych.nn.config import ModelConfig
from triptych.pretrained.adapters import ADAPTER_FILE, Adapter
from triptych.pretrained.weights import WEIGHT_FILES, Reading, Weights, weight_files
from triptych.registry import TaskSpec, built_in_tasks
from triptych.storage.model_folder import StoredModel

DRAFT = "the export"
"""Messages use this name for a model that is read back to check an export."""
OWN_MODEL_TYPE = "triptych"
"""An export that carries its own modelling code has this type."""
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
    """Returns the family's name for an activation.

    If it has none, any other is returned, so that reading the export back finds the difference.
    """
    return next((theirs for theirs, own in names.items() if own == ours), next(iter(names)))


@dataclass(frozen=True)
class Published:
    name: str
    """The model's path or id, as the user gave it."""
    folder: Path
    base: Path | None = None
    """For an adapter, this is its base model's folder, which supplies the files that the adapter's folder lacks."""

    @property
    def folders(self) -> list[Path]:
        return [self.folder, *filter(None, [self.base])]

    @cached_property
    def adapter(self) -> Adapter | None:
        return Adapter(self.name, self.folder, options) if (options := self.read(ADAPTER_FILE)) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read("config.json")
        return self.adapter.changed_config(config) if self.adapter else config

    @property
    def revisions(self) -> dict[str, str]:
        """Maps Hub ids to commits, for each of the model's folders that lies in the Hub's cache."""
        found = (re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", own.as_posix()) for own in self.folders)
        return {match[1].replace("--", "/"): match[2] for match in found if match}

    def path(self, file: str) -> Path:
        return next((folder / file for folder in self.folders if (folder / file).is_file()), self.folder / file)

    def read(self, file: str) -> Any:
        """Returns a JSON file's content, or {} if there is no such file."""
        path = self.path(file)
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise DamagedModelError(f"{self.name} is damaged: {file} is not valid JSON.") from error

    def refuse(self, file: str, what: str) -> NoReturn:
        raise InputError(f"{self.name}: {file} {what}, which Triptych cannot reproduce.")

    def require_options(self, supported: Mapping[str, Any], file: str = "config.json") -> None:
        """Refuses any other value of these options, each of which would change the output."""
        options = self.read(file)
        for option, value in supported.items():
            if options.get(option) not in (None, value):
                self.refuse(file, f"sets {option} to {options[option]!r}")

    def activation(self, option: str, default: str, names: Mapping[str, str] = ACTIVATIONS) -> Any:
        name = self.config.get(option, default)
        require(name in names, f"{self.name}: its {option} {name!r} is not among {listing(names)}.")
        return names[name]

    @property
    def is_classifier(self) -> bool:
        named = self.config.get("architectures") or []
        return any(name.endswith("Classification") for name in named) or bool(self.adapter and self.adapter.classifies)


@dataclass
class Draft:
    """Holds a model while it is converted to a family's layout. No change to it may alter its outputs."""

    config: Any
    description: Any
    tokenizer: Any
    weights: dict[str, Tensor]
    temperature: float
    keeps_family: bool
    """It is true if the model stems from a published model of the family that it is exported as."""
    files: dict[str, Any] = field(default_factory=dict)
    """Maps each file's name to its bytes, or to its JSON content."""
    caveats: list[str] = field(default_factory=list)
    """These sentences tell a user of the export what they must know."""

    def change(self, **settings: Any) -> None:
        self.config = replace(self.config, **settings)

    def change_core(self, **settings: Any) -> None:
        self.change(core=replace(self.config.core, **settings))


@dataclass(frozen=True)
class Family:
    architectures: Sequence[str]
    """The family reads these classes of transformers, and exports as the last."""
    supported: Mapping[str, Any]
    """Maps options of config.json to the only value that the core reproduces."""
    describe: Callable[[Published], tuple[ModelConfig, Description, Tokenizer | None]]
    """Gives the model's config, its description and its tokenizer."""
    convert: Callable[[Weights, Any, Any], None]
    """Links the weights to their names here, given that config and description."""
    publish: Callable[[Draft], dict[str, Any]] | None = None
    """Brings a draft into the family's form, adds its files, and gives its options for config.json."""
    backbone: str = ""
    """The prefix of its weights in a model with a head."""
    further_weights: Callable[[Published], dict[str, Tensor]] = lambda _model: {}
    """Reads weights from files other than the model's main ones, and returns them under Triptych's names."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps patterns for a loaded model's module names, which an adapter uses, to the names in the saved weights."""
    imposes_tokenizer: bool = False
    """transformers reads any tokenizer beside such a model as the family's own, so only its descendants fit it."""


_IN_EVERY_FAMILY: dict[str, object] = {"pruned_heads": {}, "quantization_config": None, "auto_map": None}


def family_of(model: Published) -> tuple[TaskSpec, Family]:
    """Finds a model's task and family from config.json alone, so it can be refused before its weights download."""
    config = model.read("config.json")
    kind = config.get("model_type")
    require(
        kind != OWN_MODEL_TYPE, f"{model.name} is for transformers alone: give the model that it was exported from."
    )
    specs = {name: spec for spec in built_in_tasks() for name in spec.families}
    require(kind in specs, f"{model.name} is of the model_type {kind!r}, and Triptych reads {listing(sorted(specs))}.")
    family = specs[str(kind)].family(str(kind))
    _require_architectures(model.name, config, family)
    model.require_options({**_IN_EVERY_FAMILY, **family.supported})
    return specs[str(kind)], family


def _require_architectures(name: str, config: dict[str, Any], family: Family) -> None:
    for own in config.get("architectures") or []:
        require(
            own in family.architectures,
            f"{name} is a {own}, and of its family Triptych reads {listing(family.architectures)}.",
        )


def read_published(model: Published) -> StoredModel:
    spec, family = family_of(model)
    _require_architectures(model.name, model.config, family)  # An adapter may have brought another.
    if model.is_classifier and not family.architectures[-1].endswith("Classification"):
        model.refuse(ADAPTER_FILE, f"sets task_type to 'SEQ_CLS' for a {model.config['model_type']}")
    config, description, tokenizer = family.describe(model)
    folder = model.base or model.folder
    require(weight_files(folder), f"{model.name} has no {WEIGHT_FILES[0]}, or lacks one of its shards.")

    def read_weights() -> dict[str, Tensor]:
        weights = Reading(model.name, folder, family.backbone)
        if model.adapter:
            weights.merge(model.adapter, family.renamed)
        family.convert(weights, config, description)
        return weights.finish() | family.further_weights(model)

    kind = model.config["model_type"]
    return StoredModel(
        description, tokenizer, spec, config, read_weights, family=kind, revisions=model.revisions, is_published=True
    )
