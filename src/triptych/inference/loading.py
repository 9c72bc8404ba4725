"""Opening a model, ours or published. It reads tensors and JSON, and runs no code unless the user allows that."""

import json
import logging
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from pydantic import ValidationError

from triptych.errors import InputError, listing, require
from triptych.hardware import why_gpu_is_unusable
from triptych.inference.folder import RunFolder, require_known_format
from triptych.inference.predictor import Predictor
from triptych.inference.published import Published, read_published
from triptych.inference.storage import CONFIG_FILE, WEIGHTS_FILE, StoredModel, read_model
from triptych.registry import TASKS, code_in
from triptych.seeds import drawing_from

logger = logging.getLogger(__name__)


def load_predictor(
    path: str | PathLike[str], device: str | torch.device = "auto", *, task: str | None = None, trust_code: bool = False
) -> Predictor:
    try:
        predictor = _load_predictor(path, _device(device), task, trust_code)
    except InputError as error:
        if " is damaged: " in str(error) and RunFolder(Path(path)).best_checkpoint.is_file():
            raise InputError(f"{error} `triptych train --resume {path}` restores it.") from error
        raise
    # Not the whole path, since a page that names the model may be published.
    folder = Path(path).expanduser()
    predictor.name = folder.resolve().name if folder.exists() else str(path)
    return predictor


def _load_predictor(path: str | PathLike[str], place: torch.device, task: str | None, trust_code: bool) -> Predictor:
    model = open_model(path, task, trust_code=trust_code)
    assert model.read_weights is not None
    kind, weights = model.spec.predictor_type, model.read_weights()
    with _reading(path):
        # Compared without allocating, since a damaged config may describe any size of model.
        with torch.device("meta"):
            expected = kind.build_network(model.config, model.description).state_dict()
        for name in sorted(expected.keys() | weights.keys()):
            fits = name in expected and name in weights and expected[name].shape == weights[name].shape
            if not fits and not (name not in weights and kind.may_lack(name, model.description)):
                raise InputError(f"{path} is damaged: {WEIGHTS_FILE} does not fit {CONFIG_FILE}, in {name}.")
        with drawing_from(model.seed):
            network = kind.build_network(model.config, model.description)
    # The hub's cached files never change, so their weights stay mapped. A folder's may be overwritten, and are copied.
    network.load_state_dict(weights, strict=False, assign=not Path(path).expanduser().exists())
    network = network.to(place).eval()
    predictor = kind(model.spec, network, model.config, model.description, model.tokenizer, model.temperature)
    predictor.seed, predictor.family = model.seed, model.family
    return predictor


def open_model(path: str | PathLike[str], task: str | None = None, *, trust_code: bool = False) -> StoredModel:
    """A run, an exported model, a folder in the Hugging Face layout, or an id on the hub."""
    name, folder = str(path), _model_folder(Path(path).expanduser(), task)
    with _reading(name):
        stored = json.loads((folder / CONFIG_FILE).read_bytes())
        if "model_type" in stored:
            model = read_published(Published(name, folder))
        else:
            require_known_format(stored.get("format") if "triptych" in stored else None, folder)
            is_known = stored["task"] in TASKS or "task" in code_in(stored)
            require(is_known, f"{name} holds a model for the unknown task {stored['task']!r}.")
            model = read_model(folder, stored, trust_code)
    require(task in (None, model.spec.name), f"{name} holds a model of the {model.spec.name} task, and not of {task}.")
    return replace(model, read_weights=_reading(name)(model.read_weights))  # type: ignore[type-var]


def _model_folder(path: Path, task: str | None) -> Path:
    is_hub_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path.as_posix()) and not path.exists()
    if is_hub_id and not (path.parent.name and path.parent.exists()):
        from triptych.inference.hub import fetch

        return fetch(path.as_posix())
    require(path.is_dir(), f"{path} is not a folder: give a run, an exported model or a Hugging Face id.")
    run = RunFolder(path)
    if members := [name for name in TASKS if (run.model / name / CONFIG_FILE).is_file()]:
        task = task or (members[0] if len(members) == 1 else None)
        require(task in members, f"{path} holds several models: choose among {listing(members)} with --task.")
        return run.model / str(task)
    for folder in (run.model, path):
        if (folder / CONFIG_FILE).is_file():
            return folder
    require(
        not run.config.is_file(),
        f"{path} has no model/{CONFIG_FILE}. `triptych train --resume {path}` continues or restores it.",
    )
    raise InputError(f"{path} is neither a Triptych run nor an exported model: it has no {CONFIG_FILE}.")


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # tokenizers and safetensors raise plain Exceptions.
    except Exception as error:
        raise InputError(f"{name} is damaged: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"in {CONFIG_FILE}, {'.'.join(map(str, first['loc']))}: {first['msg']}."
    if isinstance(error, KeyError):
        return f"{CONFIG_FILE} lacks {error}."
    if isinstance(error, pickle.UnpicklingError):
        return "its weights file is cut short, or holds more than tensors."
    return f"{CONFIG_FILE} is not valid JSON." if isinstance(error, json.JSONDecodeError) else f"{error}."


def _device(name: str | torch.device) -> torch.device:
    if str(name).startswith(("auto", "cuda")) and (fault := why_gpu_is_unusable()):
        require(name == "auto", fault)
        logger.warning(f"{fault} The model runs on the CPU.")
        return torch.device("cpu")
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {name!r} is not available here: try 'cpu' or 'auto'.") from error
