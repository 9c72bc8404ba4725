"""Loads a Triptych model or a published one. It reads tensors and JSON, and runs no code unless the user allows it."""

import json
import logging
import math
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from triptych._support.hardware import why_gpu_is_unusable
from triptych._support.seeds import seeded_rng
from triptych.data.trained_on import find_record
from triptych.errors import DamagedModelError, InputError, listing, require
from triptych.models.engines import TITLES, open_on_engine, refuse_without_network
from triptych.models.predictor import Predictor
from triptych.pretrained.adapters import ADAPTER_FILE
from triptych.pretrained.published import Published, read_published
from triptych.pretrained.weights import weight_files
from triptych.registry import TASKS, code_in
from triptych.storage.model_folder import CONFIG_FILE, WEIGHTS_FILE, StoredModel, read_model
from triptych.storage.run_folder import RunFolder, require_known_format

logger = logging.getLogger(__name__)

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_SPARE_ELEMENTS, _ASSUMED_WIDTH = 2**25, 4096


def load_predictor(
    path: str | PathLike[str], device: str | torch.device = "auto", *, task: str | None = None, trust_code: bool = False
) -> Predictor:
    try:
        predictor = _load_predictor(path, device, task, trust_code)
    except DamagedModelError as error:
        if RunFolder(Path(path).expanduser()).best_checkpoint.is_file():
            raise DamagedModelError(f"{error} `triptych train --resume {path}` restores it.") from error
        raise
    # The name leaves out the rest of the path, since a page that shows it may be published.
    folder = Path(path).expanduser()
    predictor.name = folder.resolve().name if folder.exists() else str(path)
    return predictor


def _load_predictor(path: str | PathLike[str], device: Any, task: str | None, trust_code: bool) -> Predictor:
    folder, model = _open(path, task, trust_code)
    if model.engine:
        require(str(device) in ("auto", "cpu"), f"{path} runs on the CPU, with {TITLES[model.engine]}: drop --device.")
        with _reporting_damage(path):
            return open_on_engine(model, folder)
    assert model.read_weights is not None
    place, kind, weights = _device(device), model.spec.predictor_type, model.read_weights()
    with _reporting_damage(path):
        network = _build_checked_network(path, model, weights)
    # The hub's cached files never change, so their weights stay mapped. A folder's may be overwritten, and are copied.
    network.load_state_dict(weights, strict=False, assign=not Path(path).expanduser().exists())
    network = network.to(place).eval()
    predictor = kind(model.spec, network, model.config, model.description, model.tokenizer, model.temperature)
    predictor.seed, predictor.family, predictor.revisions = model.seed, model.family, model.revisions
    predictor.trained_on, predictor.is_published = model.trained_on, model.is_published
    return predictor


def _build_checked_network(path: str | PathLike[str], model: StoredModel, weights: dict[str, Tensor]) -> nn.Module:
    """Builds the network, and checks that the stored weights fit it.

    A damaged config may describe a model of any size, so a network that outgrows its weights is first checked on the
    meta device. Others skip that, since it imports torch's compiler, which takes as long as importing torch.
    """
    kind = model.spec.predictor_type

    def build(context: AbstractContextManager[Any]) -> nn.Module:
        with seeded_rng(model.seed), context:
            network = model.spec.build_network(model.config, model.description)
        expected = network.state_dict()
        for name in sorted(expected.keys() | weights.keys()):
            fits = name in expected and name in weights and expected[name].shape == weights[name].shape
            if not fits and not (name not in weights and kind.may_lack(name, model.description)):
                raise DamagedModelError(f"{path} is damaged: {WEIGHTS_FILE} does not fit {CONFIG_FILE}, in {name}.")
        return network

    with suppress(_AllocationLimit.Exceeded):
        return build(_AllocationLimit(2 * sum(weight.numel() for weight in weights.values()) + _SPARE_ELEMENTS))
    build(torch.device("meta"))
    return build(nullcontext())


class _AllocationLimit(TorchFunctionMode):
    """Raises `Exceeded` once the tensors created within it would hold more than `numbers` elements in all."""

    class Exceeded(BaseException):
        """This is no `Exception`, since code that builds a user's class would report one as that class's fault."""

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.left = numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args:
            self.left -= math.prod(args[0] if isinstance(args[0], Sequence) else args)
        elif func is torch.arange and len(args) == 1:  # Each position may become a row of a position table.
            self.left -= _ASSUMED_WIDTH * int(args[0])
        if self.left < 0:
            raise self.Exceeded
        return func(*args, **kwargs or {})


def open_model(path: str | PathLike[str], task: str | None = None, *, trust_code: bool = False) -> StoredModel:
    """Opens a run, an exported model, a folder in the Hugging Face layout or a Hub id, without building its network."""
    _, model = _open(path, task, trust_code)
    if model.engine:
        refuse_without_network(str(path), model.engine)
    return model


def _open(path: str | PathLike[str], task: str | None, trust_code: bool) -> tuple[Path, StoredModel]:
    name, folder = str(path), _model_folder(Path(path).expanduser(), task)
    with _reporting_damage(name):
        has_adapter = (folder / ADAPTER_FILE).is_file()
        stored = {} if has_adapter else json.loads((folder / CONFIG_FILE).read_bytes())
        if has_adapter or "model_type" in stored:
            base = _base_folder(name, folder) if has_adapter and not weight_files(folder) else None
            model = read_published(Published(name, folder, base))
        else:
            require_known_format(stored.get("format") if "triptych" in stored else None, folder)
            is_known = stored["task"] in TASKS or "task" in code_in(stored)
            require(is_known, f"{name} holds a model for the unknown task {stored['task']!r}.")
            model = read_model(folder, stored, trust_code)
            is_known = not model.engine or model.engine in model.spec.predictor_type.engines
            require(is_known, f"{name} is for the unknown engine {model.engine!r}: upgrade Triptych to open it.")
    require(task in (None, model.spec.name), f"{name} holds a model of the {model.spec.name} task, and not of {task}.")
    model = replace(model, trained_on=find_record(folder))
    return folder, replace(model, read_weights=_reporting_damage(name)(model.read_weights))  # type: ignore[type-var]


def _base_folder(name: str, folder: Path) -> Path:
    """Finds the folder of the base model that the adapter in `folder` names."""
    adapter = Published(name, folder).adapter
    options = adapter.options if adapter else {}
    named = options.get("base_model_name_or_path")
    require(named, f"{name} holds only an adapter: name its base in {ADAPTER_FILE}, as base_model_name_or_path.")
    path = Path(str(named)).expanduser()
    try:
        base = _model_folder(folder / path if (folder / path).is_dir() else path, None, options.get("revision"))
    except InputError as error:
        raise InputError(f"{name} is an adapter, whose base cannot be opened: {error}") from error
    is_plain = "model_type" in Published(str(named), base).read(CONFIG_FILE) and not (base / ADAPTER_FILE).is_file()
    require(is_plain, f"{name} is an adapter, and its base {named} is a Triptych model or has an adapter of its own.")
    return base


def _model_folder(path: Path, task: str | None, revision: str | None = None) -> Path:
    is_hub_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path.as_posix()) and not path.exists()
    if is_hub_id and not (path.parent.name and path.parent.exists()):
        from triptych.pretrained.hub import fetch

        return fetch(path.as_posix(), revision)
    require(path.is_dir(), f"{path} is not a folder: give a run, an exported model or a Hugging Face id.")
    run = RunFolder(path)
    if members := [name for name in TASKS if (run.model / name / CONFIG_FILE).is_file()]:
        task = task or (members[0] if len(members) == 1 else None)
        require(task in members, f"{path} holds several models: choose among {listing(members)} with --task.")
        return run.model / str(task)
    for folder in (run.model, path):
        if (folder / CONFIG_FILE).is_file() or (folder / ADAPTER_FILE).is_file():
            return folder
    require(
        not run.config.is_file(),
        f"{path} has no model/{CONFIG_FILE}. `triptych train --resume {path}` continues or restores it.",
    )
    raise InputError(f"{path} is neither a Triptych run nor an exported model: it has no {CONFIG_FILE}.")


@contextmanager
def _reporting_damage(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # tokenizers and safetensors raise plain Exceptions.
    except Exception as error:
        raise DamagedModelError(f"{name} is damaged: {_cause(error)}") from error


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
