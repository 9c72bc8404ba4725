"""A model folder: tensors and JSON, with a copy of any code of the user's."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from triptych import atomic
from triptych.data.description import Preprocessing, TextDescription
from triptych.data.tokenizer import TOKENIZER_FILE, Tokenizer
from triptych.errors import InputError, require
from triptych.inference.folder import FORMAT
from triptych.nn.config import ModelConfig
from triptych.registry import TaskSpec, code_in, find_task, require_trust, set_code
from triptych.version import __version__

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
CODE_FILES = ("attention.py", "feedforward_layer.py", "mixer-*.py", "network.py", "task.py")
"""Patterns."""


@dataclass(frozen=True)
class StoredModel(Preprocessing):
    """A trained model as data, whether Triptych saved it or someone else published it. No network is built yet."""

    spec: TaskSpec
    config: ModelConfig
    read_weights: Callable[[], dict[str, Tensor]] | None
    """Gives them under the names of this project's modules. None where only the rest is wanted."""
    temperature: float = 1.0
    seed: int = 0
    """That it was built with. A user's layer may draw values that it does not save, such as random features."""
    family: str | None = None
    """The model_type of the published model that it stems from. An export keeps to that where it can."""
    engine: str | None = None
    """The export format of the library that runs it. Its weights are then in that library's files."""


def write_model(folder: Path, model: StoredModel) -> None:
    """Of a task's config, only the model's own fields are kept: training settings are no part of it."""
    folder.mkdir(parents=True, exist_ok=True)
    config = asdict(model.config)
    stored = {
        "format": FORMAT,
        "triptych": __version__,
        **model.spec.stored,
        "model": {field.name: config[field.name] for field in fields(model.spec.predictor_type.config_type)},
        "data": asdict(model.description),
        "temperature": model.temperature,
        "seed": model.seed,
        "family": model.family,
        **({"engine": model.engine} if model.engine else {}),
    }
    if model.read_weights:
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.read_weights().items()}
        with atomic.replacing(folder / WEIGHTS_FILE) as file:
            file.write(safetensors.torch.save(weights))
    for key, plugin in code_in(stored).items():
        code, name = plugin.load(), f"{key.rpartition('.')[2]}.py"
        set_code(stored, key, f"{name}:{plugin.symbol}" if plugin.file else plugin.source, code.sha256)
        if plugin.file:
            with atomic.replacing(folder / name) as file:
                file.write(code.text)
    if model.tokenizer:
        atomic.write_text(folder / TOKENIZER_FILE, model.tokenizer.to_json())
    atomic.write_text(folder / CONFIG_FILE, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")


def read_model(folder: Path, stored: dict[str, Any], trust_code: bool) -> StoredModel:
    """`stored` is the content of the folder's config."""
    for key, plugin in code_in(stored).items():
        if plugin.file:
            set_code(stored, key, str(folder / str(plugin.source)), plugin.sha256)
    require_trust(stored, trust_code)
    spec = find_task(stored["task"], stored.get("task_sha256"))
    config: Any = TypeAdapter(spec.predictor_type.config_type).validate_python(stored["model"])
    description: Any = TypeAdapter(spec.predictor_type.description_type).validate_python(stored["data"])
    temperature, tokenizer = float(stored["temperature"]), None
    require(temperature > 0, f"{folder} is damaged: its temperature is not positive.")
    if isinstance(description, TextDescription):
        require((folder / TOKENIZER_FILE).is_file(), f"{folder} is damaged: {TOKENIZER_FILE} is missing.")
        tokenizer = Tokenizer.load(folder)
        if len(tokenizer) != description.vocabulary_size:
            raise InputError(f"{folder} is damaged: {TOKENIZER_FILE} belongs to another model.")

    def read_weights() -> dict[str, Any]:
        require((folder / WEIGHTS_FILE).is_file(), f"{folder} is damaged: {WEIGHTS_FILE} is missing.")
        return safetensors.torch.load_file(folder / WEIGHTS_FILE)

    seed, family = int(stored.get("seed", 0)), stored.get("family")
    return StoredModel(
        description, tokenizer, spec, config, read_weights, temperature, seed, family, stored.get("engine")
    )
