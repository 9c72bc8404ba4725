"""A model folder: tensors and JSON, with a copy of any attention file of the user's."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter

from triptych import atomic
from triptych.core.custom import import_source, split_source
from triptych.errors import require
from triptych.models.stored import StoredModel
from triptych.preprocessing.description import Description
from triptych.preprocessing.tokenizer import TOKENIZER_FILE, Tokenizer
from triptych.runs.folder import FORMAT
from triptych.version import __version__

CONFIG_FILE, WEIGHTS_FILE, ATTENTION_FILE = "config.json", "model.safetensors", "attention.py"


def write_model(folder: Path, model: StoredModel, config_type: type, *, with_weights: bool = True) -> None:
    """Of a task's config, only the fields of `config_type` are kept: training settings are no part of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = asdict(model.config)
    if with_weights:
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.read_weights().items()}
        with atomic.replacing(folder / WEIGHTS_FILE) as file:
            file.write(safetensors.torch.save(weights))
        _copy_attention(folder, model.config.core.attention, settings["core"]["attention"])
    if model.tokenizer:
        atomic.write_text(folder / TOKENIZER_FILE, model.tokenizer.to_json())
    stored = {
        "format": FORMAT,
        "triptych": __version__,
        "task": model.description.task,
        "model": {field.name: settings[field.name] for field in fields(config_type)},
        "data": asdict(model.description),
        "temperature": model.temperature,
    }
    atomic.write_text(folder / CONFIG_FILE, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")


def read_model(folder: Path, stored: dict[str, Any], config_type: type) -> StoredModel:
    """`stored` is the content of the folder's config. Nothing is imported."""
    attention = stored["model"]["core"]["attention"]
    if ".py:" in (attention["source"] or ""):
        attention["source"] = str(folder / attention["source"])
    config: Any = TypeAdapter(config_type).validate_python(stored["model"])
    description: Any = TypeAdapter(Description).validate_python(stored["data"])
    temperature, tokenizer = float(stored["temperature"]), None
    require(temperature > 0, f"{folder} is damaged: its temperature is not positive.")
    if hasattr(description, "vocabulary_size"):
        require((folder / TOKENIZER_FILE).is_file(), f"{folder} is damaged: {TOKENIZER_FILE} is missing.")
        tokenizer = Tokenizer.load(folder)
        require(
            len(tokenizer) == description.vocabulary_size,
            f"{folder} is damaged: {TOKENIZER_FILE} belongs to another model.",
        )

    def read_weights() -> dict[str, Any]:
        require((folder / WEIGHTS_FILE).is_file(), f"{folder} is damaged: {WEIGHTS_FILE} is missing.")
        return safetensors.torch.load_file(folder / WEIGHTS_FILE)

    return StoredModel(config, description, tokenizer, read_weights, temperature)


def _copy_attention(folder: Path, attention: Any, settings: dict[str, Any]) -> None:
    if attention.source is None:
        return
    imported, (place, name) = import_source(attention), split_source(attention.source)
    settings["sha256"] = imported.sha256
    if place.endswith(".py"):
        settings["source"] = f"{ATTENTION_FILE}:{name}"
        with atomic.replacing(folder / ATTENTION_FILE) as file:
            file.write(imported.code)
