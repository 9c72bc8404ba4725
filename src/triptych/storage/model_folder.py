"""Reads and writes a model folder, which holds tensors, JSON and a copy of any code of the user's."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from triptych._support import atomic
from triptych._support.version import __version__
from triptych.data.description import Preprocessing, TextDescription
from triptych.data.stored_tokenizer import load_tokenizer
from triptych.data.tokenizer import ORIGINAL_FILE, TOKENIZER_FILE
from triptych.data.trained_on import TRAINED_ON_FILE
from triptych.errors import DamagedModelError
from triptych.nn.config import ModelConfig
from triptych.registry import TaskSpec, code_in, find_task, require_trust, set_code
from triptych.storage.checksums import file_checksums, pack_tensors, read_tensors, require_file, require_whole_files
from triptych.storage.run_folder import FORMAT
from triptych.storage.upgrade import upgrade_model

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
CODE_FILES = ("attention.py", "feedforward_layer.py", "mixer-*.py", "network.py", "task.py")
"""These glob patterns match the copies of the user's code in a model folder."""


def model_files(folder: Path) -> list[Path]:
    """Lists the files that writing a model would replace, in `folder` and in the folders directly under it."""
    names = CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE, ORIGINAL_FILE, TRAINED_ON_FILE, *CODE_FILES
    return [file for name in names for depth in ("", "*/") for file in folder.glob(depth + name)]


@dataclass(frozen=True)
class StoredModel(Preprocessing):
    """A trained model as data, whether Triptych saved it or someone else published it. No network is built yet."""

    spec: TaskSpec
    config: ModelConfig
    read_weights: Callable[[], dict[str, Tensor]] | None
    """Returns the weights under Triptych's parameter names. It is None when the weights are not wanted."""
    temperature: float = 1.0
    seed: int = 0
    """The network was built with this seed. A user's layer may draw unsaved values, such as random features."""
    family: str | None = None
    """The `model_type` of the published model that this one stems from. An export keeps that type where it can."""
    engine: str | None = None
    """Names the library that runs an exported model, such as "onnx". The weights are then in that library's files."""
    revisions: dict[str, str] = field(default_factory=dict)
    """Maps the id of each Hugging Face Hub model that this one stems from to its commit."""
    is_published: bool = False
    """Whether its weights are a publisher's, which no run has trained further."""


def write_model(folder: Path, model: StoredModel) -> None:
    """Writes a model folder. It keeps only the model's own fields of the config, and no training settings."""
    folder.mkdir(parents=True, exist_ok=True)
    config = asdict(model.config)
    # An engine has written its files already.
    checked = [file for file in folder.rglob("*") if file.is_file()] if model.engine else []
    stored = {
        "format": FORMAT,
        "triptych": __version__,
        **model.spec.stored,
        "model": {own.name: config[own.name] for own in fields(model.spec.network_config_type)},
        "data": asdict(model.description),
        "temperature": model.temperature,
        "seed": model.seed,
        "family": model.family,
        "revisions": model.revisions,
        "is_published": model.is_published,
        **({"engine": model.engine} if model.engine else {}),
    }
    if model.read_weights:
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.read_weights().items()}
        with atomic.replacing(folder / WEIGHTS_FILE) as file:
            file.write(pack_tensors(weights))
    for key, plugin in code_in(stored).items():
        code, name = plugin.load(), f"{key.rpartition('.')[2]}.py"
        set_code(stored, key, f"{name}:{plugin.symbol}" if plugin.file else plugin.source, code.sha256)
        if plugin.file:
            with atomic.replacing(folder / name) as file:
                file.write(code.text)
    copy_trained_on(model.trained_on, folder)
    if model.tokenizer:
        atomic.write_text(folder / TOKENIZER_FILE, model.tokenizer.to_json())
    if model.tokenizer and model.tokenizer.original:
        with atomic.replacing(folder / ORIGINAL_FILE) as file:
            file.write(model.tokenizer.original)
        checked.append(folder / ORIGINAL_FILE)
    else:
        (folder / ORIGINAL_FILE).unlink(missing_ok=True)
    stored["checksums"] = file_checksums(folder, checked)
    atomic.write_text(folder / CONFIG_FILE, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")


def copy_trained_on(record: Path | None, folder: Path) -> None:
    if record and record.is_file():
        with atomic.replacing(folder / TRAINED_ON_FILE) as file:
            file.write(record.read_bytes())


def read_model(folder: Path, stored: dict[str, Any], trust_code: bool) -> StoredModel:
    """Reads a model folder, whose parsed config.json is `stored`. The weights are read later, on demand."""
    stored = upgrade_model(stored, folder)
    for key, plugin in code_in(stored).items():
        if plugin.file:
            set_code(stored, key, str(folder / str(plugin.source)), plugin.sha256)
    require_trust(stored, trust_code)
    require_whole_files(folder, stored["checksums"])
    spec = find_task(stored["task"], stored["task_sha256"])
    config: Any = TypeAdapter(spec.network_config_type).validate_python(stored["model"])
    description: Any = TypeAdapter(spec.description_type).validate_python(stored["data"])
    temperature, tokenizer = float(stored["temperature"]), None
    if not temperature > 0:  # This refuses NaN too.
        raise DamagedModelError(f"{folder} is damaged: its temperature is not positive.")
    if isinstance(description, TextDescription):
        require_file(folder, TOKENIZER_FILE)
        tokenizer = load_tokenizer(folder)
        if len(tokenizer) != description.vocabulary_size:
            raise DamagedModelError(f"{folder} is damaged: {TOKENIZER_FILE} belongs to another model.")

    def read_weights() -> dict[str, Any]:
        require_file(folder, WEIGHTS_FILE)
        return read_tensors(folder / WEIGHTS_FILE)

    seed, family = int(stored["seed"]), stored["family"]
    history = stored.get("engine"), stored["revisions"], bool(stored["is_published"])
    return StoredModel(description, tokenizer, spec, config, read_weights, temperature, seed, family, *history)
