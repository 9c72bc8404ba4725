"""Whether a command may start in a folder, or continue the run that is there."""

import json
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning import Trainer

from triptych._support import atomic
from triptych._support.ownership import RECORD, RUN_FOLDERS, is_stored_run
from triptych.data.loader import PlannedData
from triptych.errors import InputError, listing, require
from triptych.registry import code_in, find_task, set_code
from triptych.runs.checkpoints import read_checkpoint
from triptych.runs.config import Config
from triptych.runs.parser import default_settings
from triptych.runs.restoration import restore_model
from triptych.storage.config_files import copy_code, flatten, read_config, write_run_config
from triptych.storage.model_folder import StoredModel, model_files, write_model
from triptych.storage.run_folder import RunFolder
from triptych.storage.upgrade import later_data_options, upgrade_settings

logger = logging.getLogger(__name__)

BUDGET = ("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time")
_DEVICES = ("devices", "num_nodes", "accelerator", "strategy")
_LOGGING = ("logger", "log_every_n_steps", "enable_progress_bar", "enable_model_summary", "profiler")
_MAY_CHANGE = (
    *(f"trainer.{name}" for name in (*BUDGET, *_DEVICES, *_LOGGING, "default_root_dir")),
    "wandb",
    "panels",
    "checkpoint.every_minutes",
    *(f"model.{name}" for name in ("activation_checkpointing", "compile", "tf32", "fsdp_reduce_once")),
    "model.core.attention.allow_leak",
)
_DATA_PLACES = re.compile(r"data\.(\w+\.)?(path|num_workers)")


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    step: int = 0
    """That of the checkpoint to resume from; 0 for a new run."""
    is_finished: bool = False
    advice: str = ""
    """How a run that has finished could go on."""


def leaves_results_alone(key: str) -> bool:
    """Whether a setting only says where a run's data is, what it runs on, or how it is followed."""
    if key.removeprefix("trainer.") in BUDGET:
        return False
    return bool(_DATA_PLACES.fullmatch(key)) or f"{key}.".startswith(tuple(f"{name}." for name in _MAY_CHANGE))


def begin_in(folder: RunFolder, config: Config, data: PlannedData, trainer: Trainer) -> Start:
    """Makes a locked folder ready for the run to start or continue in."""
    start = check_start(folder, config.settings, data.summary["fingerprint"], trainer.world_size)
    if start.step or start.is_finished:
        restore_model(folder, config, data, trainer)
    else:
        (folder.path / RECORD).touch()
        if kept := folder.set_aside(_replaced_files(folder, config.settings)):
            logger.info(f"What {folder.path} held is kept in {kept}.")
    if not start.is_finished:
        write_run_config(folder.config, config.settings)
        copy_code(config.settings, folder.path)
        for place in (folder.last_checkpoint.parent, folder.model):
            atomic.remove_leftovers(place)
    if isinstance(data.inherited, StoredModel) and not start.step and not start.is_finished:
        # Under LoRA the checkpoints lack the pretrained weights, so the run keeps those once.
        write_model(
            folder.origin,
            data.inherited if config.flat.get("model.lora.rank") else replace(data.inherited, read_weights=None),
        )
    return start


def check_start(
    folder: RunFolder, settings: dict[str, Any], fingerprint: dict[str, str], processes: int | None
) -> Start:
    """Refuses to mix two runs in one folder, and says what changes on resuming. It writes nothing.

    Without a number of `processes`, it only checks.
    """
    elsewhere = "choose another --run_dir for a new run"
    if not is_stored_run(folder.config) and os.path.lexists(folder.config):
        raise InputError(f"{folder.config} is not a run's, and would be replaced: {elsewhere}.")
    names = listing(path.relative_to(folder.path).as_posix() for path in _in_the_way(folder, settings))
    require(not names, f"{folder.path} holds files that a run would replace ({names}): move them, or {elsewhere}.")
    if not any(path.exists() for path in _work(folder)):
        return Start(folder)
    spec = find_task(settings["task"], settings["task_sha256"])
    stored = upgrade_settings(read_config(folder.config), spec.options_type)
    earlier_code, code = code_in(stored), code_in(settings)
    for key, plugin in code.items():
        earlier = earlier_code.get(key)
        # Its file may have moved.
        if earlier and earlier.symbol == plugin.symbol and (plugin.file or earlier.source == plugin.source):
            require(
                earlier.sha256 == plugin.sha256,
                f"The source of {key}, {plugin.source}, has been edited since {folder.path} was started: restore it"
                f"{f' from {folder.last_checkpoint.parent}' if plugin.file else ''}, or {elsewhere}.",
            )
            set_code(stored, key, plugin.source, plugin.sha256)
    asked = flatten(settings)
    # A key that the stored config lacks was added to Triptych later, and has its default.
    had = {key: value for key, value in default_settings(spec).items() if key in asked} | flatten(stored)
    changes = {key: f"{key} {had.get(key)} → {asked.get(key)}" for key in had | asked if had.get(key) != asked.get(key)}
    # The fingerprint says whether the data has changed, when it has moved or is read under a later option.
    later = later_data_options(changes)
    changed_data = [key for key in changes if _DATA_PLACES.fullmatch(key)]
    allowed = tuple(f"{key}." for key in (*_MAY_CHANGE, *later, *changed_data))
    refused = [text for key, text in changes.items() if not f"{key}.".startswith(allowed)]
    if "task" in changes:
        refused = [changes["task"]]
    require(not refused, f"{folder.path} holds a run with another config ({'; '.join(refused[:6])}): {elsewhere}.")

    results = folder.read_results()
    is_finished = results and results["training"]["budget"] == {name: settings["trainer"][name] for name in BUDGET}
    checkpoint = {}
    if folder.last_checkpoint.is_file():
        checkpoint = read_checkpoint(folder.last_checkpoint, lazily=True, verify=bool(processes) and not is_finished)
    earlier = checkpoint.get("triptych", {}).get("fingerprint") or results.get("data", {}).get(
        "fingerprint", fingerprint
    )
    changed = [name for name in fingerprint if fingerprint[name] != earlier.get(name)]
    flags = " ".join(f"--{key} {json.dumps(had.get(key))}" for key in later)
    require(
        not changed,
        f"The data has changed since {folder.path} was started (in {', '.join(changed)}): "
        + f"read it as the run did, with {flags}, or " * bool(flags)
        + f"{elsewhere}.",
    )

    if is_finished:
        unused = f" Nothing is left for these changes to act on: {'; '.join(changes.values())}." if changes else ""
        limit = "--trainer.max_time" if results["training"]["ran_out_of_time"] else "--trainer.max_epochs or max_steps"
        further = (
            "It stopped early." if results["training"]["stopped_early"] else f"To train it further, raise {limit}."
        )
        return Start(folder, is_finished=True, advice=further + unused)
    if not checkpoint:
        require(not results, f"{folder.path} has no checkpoint to continue from: {elsewhere}.")
        if processes:
            logger.info(f"{folder.path} stopped before its first checkpoint, so it starts again.")
        return Start(folder)
    _announce(folder, checkpoint, settings, changes, processes)
    return Start(folder, checkpoint["global_step"])


def _work(folder: RunFolder) -> list[Path]:
    return [folder.results, folder.last_checkpoint, folder.best_checkpoint, folder.model]


def _replaced_files(folder: RunFolder, settings: dict[str, Any]) -> list[Path]:
    """Lists what a run that starts from step 0 would write over."""
    origin = model_files(folder.origin) if settings["model"].get("pretrained") else []
    own = [folder.metrics, folder.best_checkpoint, *model_files(folder.model), *origin]
    return [path for path in own if os.path.lexists(path)]


def _in_the_way(folder: RunFolder, settings: dict[str, Any]) -> list[Path]:
    """Finds others' files where the run must write. Its pictures and examples can take other names instead."""
    is_new, root = not folder.config.is_file(), folder.path.resolve()
    sources = [Path(path) for key, path in flatten(settings["data"]).items() if path and key.split(".")[-1] == "path"]
    found = []
    for path in (folder.path / name for name in RUN_FOLDERS):
        is_written = path != folder.origin or settings["model"].get("pretrained")
        # In a run that is also the data folder, a class of such a name would be taken for the run's own.
        if (is_written and (root / path.name in sources or not path.is_dir())) or (is_new and root in sources):
            found.append(path)
    if is_new:
        found += [folder.leak, *_work(folder), *_replaced_files(folder, settings)]
        found += [file for file in folder.path.glob(".*.partial") if file.stat().st_size and not is_stored_run(file)]
    elif folder.metrics.is_file() and not re.fullmatch(rb"step,.*\n(\d+,.*\n)*", folder.metrics.read_bytes()):
        found.append(folder.metrics)
    return [path for path in dict.fromkeys(found) if os.path.lexists(path)]


def _announce(
    folder: RunFolder,
    checkpoint: dict[str, Any],
    settings: dict[str, Any],
    changes: dict[str, str],
    processes: int | None,
) -> None:
    saved, step, trainer = checkpoint["triptych"], checkpoint["global_step"], settings["trainer"]
    for name, done in (("max_epochs", saved["epoch"] + (saved["batch"] > 0)), ("max_steps", step)):
        if trainer[name] not in (None, -1) and not trainer[name] >= done:
            raise InputError(f"trainer.{name} is {trainer[name]}, but {folder.path} has already reached {done}.")
    if processes is None:
        return
    logger.info(
        f"Resuming {folder.path} after step {step}." + (f" Changed: {'; '.join(changes.values())}." * bool(changes))
    )
    if changes.keys() & {"trainer.max_epochs", "trainer.max_steps"}:
        logger.info("From here on, the learning rate follows the schedule of the new length.")
    if saved["processes"] != processes:
        logger.warning(
            f"The run was saved on {saved['processes']} devices and continues on {processes}. The batches stay the "
            "same, but dropout, augmentation and rounding differ, so it is not bit-exact."
        )
