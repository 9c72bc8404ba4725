"""What a conversion takes over from the original, and which requests it refuses."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from triptych.core import CoreConfig
from triptych.core.mixers import OPTIONS, args_for, declined, find_mixer
from triptych.data.description import Preprocessing
from triptych.data.files.kinds import is_table, is_text_file
from triptych.data.options import having_role, labeller_of
from triptych.errors import listing, require
from triptych.runs.config import Config
from triptych.runs.own_data import OwnData
from triptych.runs.run import Run
from triptych.storage.model_folder import StoredModel
from triptych.storage.run_folder import RunFolder
from triptych.training.fine_tuning import new_parts
from triptych.training.lora import digest_of

FITTING_FILE = "fitting.json"
_RELATIVE_RATE = 6e-4
_OWN_KEYS = ("model.pretrained", "model.teacher", "model.teacher_target", "model.probe_first", "task", "size")
_OTHER_PARTS = ("config", "model.lora", "model.core.feedforward_layer")
_FOR_TRAINING = ("dropout", "attention_dropout", "stochastic_depth", "backend")


def digest_and_rate(origin: StoredModel) -> tuple[str, float]:
    """The rate follows the weights' size, which Adam's steps ignore. SmolLM2's is 12 times DINOv2's."""
    assert origin.read_weights is not None
    weights = origin.read_weights()
    sizes = [weight.float().std().item() for name, weight in weights.items() if "blocks." in name and weight.ndim == 2]
    return digest_of(weights), float(f"{_RELATIVE_RATE * np.nanmedian(sizes):.1e}")


def reading_of(origin: StoredModel, model: str, data: Any) -> dict[str, Any]:
    """Gives the settings by which a run read and drew its examples, so that the original is scored on its own task.

    `data` is the data section without them.
    """
    options, description = origin.spec.options_type, origin.description
    stored = OwnData(RunFolder(Path(model)), origin.spec, Preprocessing(description, origin.tokenizer)).settings
    names = having_role(options, "column", "kept") | {"regression", "split_seed"}
    if labeller_of(data):
        is_lines = (path := Path(data.path)).is_file() and is_text_file(path) and not is_table(path)
        names -= having_role(options, "label") | (having_role(options, "column") if is_lines else set())
    reading = {name: value for name, value in stored.items() if name in names and value != getattr(options, name, None)}
    if origin.spec.name == "documents":
        reading["max_length"] = description.max_length
    if getattr(description, "trained_with_flips", False):
        reading["augmentation"] = {"flip": True}
    return reading


def is_new(old: CoreConfig, new: CoreConfig, layer: int) -> bool:
    name = f"blocks.{layer}.self_attention.sublayer."
    return any(re.search(part, name) for part in new_parts(old, new))


def require_free_keys(keys: Iterable[str]) -> None:
    for key in keys:
        require(key not in _OWN_KEYS, f"--{key} is convert's own to set: leave it out.")
        require(not key.startswith(_OTHER_PARTS), f"convert takes no --{key}: leave it out.")


def require_new_layers(model: str, old: CoreConfig, config: Config, keep: int | None) -> None:
    core = config.core
    new = sum(is_new(old, core, layer) for layer in range(old.layers))
    require(new, f"{model} has these mixers already: set --model.core.mixer to another.")
    require(keep is None or 0 <= keep < new, f"--keep must be from 0 to {new - 1}, since {new} of the layers change.")
    require(keep is None or len(core.mixers) == 1, "--keep chooses the layers: give one --model.core.mixer.")
    for layer in (layer for layer in range(old.layers) if keep or not is_new(old, core, layer)):
        changed = listing(f"model.core.{name}" for name in _changes(old, core, layer))
        require(not changed, f"{changed} would change layer {layer} even if it stays: leave it out, or keep no layer.")
    mixers = [find_mixer(own) for own in (*core.mixers, *(old.mixers if keep else ()))]
    for name in set(OPTIONS).intersection(*(declined(mixer, core) for mixer in mixers)):
        key = f"model.core.{OPTIONS[name].setting}"
        require(key not in config.flagged, f"{key} has no effect: these mixers cannot honour it. Leave it out.")


def _changes(old: CoreConfig, core: CoreConfig, layer: int) -> list[str]:
    """Names the settings under which a layer with its old mixer would compute something else."""
    mixer = find_mixer(old.mixers[layer % len(old.mixers)])
    before, after = (asdict(own.at_layer(layer)) | {"mixer_args": args_for(mixer, own)} for own in (old, core))
    free = (*_FOR_TRAINING, "mixer", "mixer_sha256", "mixer_declines")
    return [name for name in before if name not in free and before[name] != after[name]]


def checked_run(config: Config) -> Run:
    """Finds what would stop a later stage, before the first one spends its minutes."""
    require(config.flat["model.frozen_layers"] != "all", "model.frozen_layers all would freeze the new layers too.")
    (run := Run(config)).check()
    require(run.trainer.world_size == 1, "convert runs on one device: set --trainer.devices 1.")
    require(run.data.has_validation, "convert needs a validation split: set --data.min_validation 0.")
    require(run.trainer.limit_test_batches, "convert compares on the test split: drop trainer.limit_test_batches.")
    return run


def require_same_conversion(folder: Path, request: dict[str, Any]) -> None:
    """Each stage guards its own settings. This guards what joins them, before anything is written."""
    if not (file := folder / FITTING_FILE).is_file():
        require(not RunFolder(folder).config.is_file(), f"{folder} holds another run: choose another --run_dir.")
        return
    earlier = json.loads(file.read_bytes())
    changed = ", ".join(name for name, value in request.items() if earlier.get(name) != value)
    require(not changed, f"{folder} holds a conversion that differs in {changed}: choose another --run_dir.")
