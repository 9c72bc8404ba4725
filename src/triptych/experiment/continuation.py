"""Whether a command may start in a folder, or continue the run that is there."""

import logging
from dataclasses import dataclass
from typing import Any

from triptych.errors import require
from triptych.experiment.config import default_settings
from triptych.experiment.config_files import flatten, is_stored_run, read_config
from triptych.runs.folder import RunFolder
from triptych.training.checkpoint_io import read_checkpoint

logger = logging.getLogger(__name__)

BUDGET = ("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time")
_SOURCE = "model.core.attention.source"
_DEVICES = ("devices", "num_nodes", "accelerator", "strategy")
_LOGGING = (
    "logger",
    "log_every_n_steps",
    "enable_progress_bar",
    "enable_model_summary",
    "profiler",
    "default_root_dir",
)
_MAY_CHANGE = (
    *(f"trainer.{name}" for name in (*BUDGET, *_DEVICES, *_LOGGING)),
    "wandb",
    "panels",
    "checkpoint.every_minutes",
    *(f"model.{name}" for name in ("activation_checkpointing", "compile", "tf32")),
    "data.num_workers",
    # Data may move: its fingerprint says whether it has changed.
    *(f"data.{task}path" for task in ("", "translation.", "documents.", "images.")),
)


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    step: int = 0
    """That of the checkpoint to resume from; 0 for a new run."""
    is_finished: bool = False


def check_start(
    folder: RunFolder, settings: dict[str, Any], fingerprint: dict[str, str], processes: int | None
) -> Start:
    """Refuses to mix two runs in one folder, and says what changes on resuming. It writes nothing.

    Without a number of `processes`, it only checks.
    """
    say = logger.info if processes else logger.debug
    elsewhere = "choose another --run_dir for a new run"
    has_work = any(
        path.exists() for path in (folder.last_checkpoint, folder.best_checkpoint, folder.model, folder.results)
    )
    if not folder.config.is_file():
        require(
            not has_work and not folder.metrics.exists(),
            f"{folder.path} holds files that a run would replace: {elsewhere}.",
        )
        return Start(folder)
    stored = read_config(folder.config)
    require(is_stored_run(folder.config), f"{folder.config} is not a run's, and would be replaced: {elsewhere}.")
    if not has_work:
        return Start(folder)
    changes = _changes(stored, settings)
    sources = [str(flatten(config).get(_SOURCE)).rpartition(".py:")[2] for config in (stored, settings)]
    if sources[0] == sources[1]:  # The same class, whose file may have moved.
        changes.pop(_SOURCE, None)
        require(
            "model.core.attention.sha256" not in changes,
            f"The attention's source, {flatten(settings)[_SOURCE]}, has been edited since {folder.path} was started: "
            f"restore it, or {elsewhere}.",
        )
    refused = [text for key, text in changes.items() if not f"{key}.".startswith(tuple(f"{k}." for k in _MAY_CHANGE))]
    if "task" in changes:
        refused = [changes["task"]]
    require(not refused, f"{folder.path} holds a run with another config ({'; '.join(refused[:6])}): {elsewhere}.")

    results = folder.read_results()
    checkpoint = read_checkpoint(folder.last_checkpoint, lazily=True) if folder.last_checkpoint.is_file() else {}
    earlier = checkpoint.get("triptych", {}).get("fingerprint") or results.get("data", {}).get(
        "fingerprint", fingerprint
    )
    changed = [name for name in fingerprint if fingerprint[name] != earlier.get(name)]
    require(
        not changed, f"The data has changed since {folder.path} was started (in {', '.join(changed)}): {elsewhere}."
    )

    if results and results["training"]["budget"] == {name: settings["trainer"][name] for name in BUDGET}:
        unused = f" Nothing is left for these changes to act on: {'; '.join(changes.values())}." if changes else ""
        limit = "--trainer.max_time" if results["training"]["ran_out_of_time"] else "--trainer.max_epochs or max_steps"
        further = (
            "It stopped early." if results["training"]["stopped_early"] else f"To train it further, raise {limit}."
        )
        say(f"{folder.path} has already finished. {further}{unused}")
        return Start(folder, is_finished=True)
    if not checkpoint:
        require(not results, f"{folder.path} has no checkpoint to continue from: {elsewhere}.")
        say(f"{folder.path} stopped before its first checkpoint, so it starts again.")
        return Start(folder)
    _announce(folder, checkpoint, settings, changes, processes)
    return Start(folder, checkpoint["global_step"])


def _changes(stored: dict[str, Any], settings: dict[str, Any]) -> dict[str, str]:
    old, new = flatten(stored), flatten(settings)
    # A key that the stored config lacks was added to Triptych later, and has its default.
    old |= {
        key: value for key, value in flatten(default_settings(stored["task"])).items() if key not in old and key in new
    }
    return {key: f"{key} {old.get(key)} → {new.get(key)}" for key in old | new if old.get(key) != new.get(key)}


def _announce(
    folder: RunFolder,
    checkpoint: dict[str, Any],
    settings: dict[str, Any],
    changes: dict[str, str],
    processes: int | None,
) -> None:
    saved, step, trainer = checkpoint["triptych"], checkpoint["global_step"], settings["trainer"]
    for name, done in (("max_epochs", saved["epoch"] + (saved["batch"] > 0)), ("max_steps", step)):
        require(
            trainer[name] in (None, -1) or trainer[name] >= done,
            f"trainer.{name} is {trainer[name]}, but {folder.path} has already reached {done}.",
        )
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
