"""Training from Python. The command line calls `prepare_run` too."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.api.common import Place, Settings, as_a_command, as_folder
from triptych.errors import require

if TYPE_CHECKING:
    from triptych.data.loader import PlannedData
    from triptych.runs.config import Config
    from triptych.runs.run import Run
    from triptych.training.module import TaskModule


def train(
    config: Place | Settings | Sequence[Place | Settings],
    overrides: Settings | None = None,
    run_dir: Place | None = None,
    *,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Trains, or continues the run in `run_dir`, and returns the content of results.json.

    `config` is a preset, a file or a dict, or a list of those of which later ones override earlier ones.
    """
    with as_a_command():
        name = Path(config).stem if isinstance(config, str | PathLike) else None
        return prepare_run(_parse(config, overrides, trust_code), run_dir, name).execute()


def prepare_run(config: Config, run_dir: Place | None, name: str | None) -> Run:
    """Checks and announces a run, which is then ready to execute. Without `run_dir`, `name` names a new folder."""
    from triptych.runs.run import Run

    run = Run(config, as_folder(run_dir), name)
    if not run.trainer.is_global_zero:  # Rank 0 gives the notes and warnings for all ranks.
        logging.getLogger("triptych").setLevel(logging.ERROR)
    run.check()
    run.announce()
    return run


def build(
    config: Place | Settings | Sequence[Place | Settings],
    overrides: Settings | None = None,
    *,
    trust_code: bool = False,
) -> tuple[TaskModule[Any, Any], PlannedData]:
    """Builds a config's LightningModule and LightningDataModule, for a Trainer of your own.

    The seed of an earlier `lightning.seed_everything` takes the place of the config's, unless `overrides` give one.
    """
    from triptych._support.seeds import lightning_seed
    from triptych.runs.unused import check_used

    with as_a_command():
        seeded = {} if (seed := lightning_seed()) is None else {"seed_everything": seed}
        parsed = _parse(config, {**seeded, **(overrides or {})}, trust_code)
        for key in sorted(parsed.flagged):
            is_used = key.startswith(("model.", "data.", "task", "seed_everything"))
            require(is_used, f"{key} has no effect in triptych.build: set it on your own Trainer.")
        check_used(parsed, data := parsed.build_data())
        return parsed.build_module(data), data


def _parse(config: Any, overrides: Settings | None, trust_code: bool) -> Config:
    from triptych.runs.config import parse_config
    from triptych.runs.python_settings import as_flags, as_layer
    from triptych.storage.config_files import find_config, read_layer

    def layer(given: Place | Settings) -> dict[str, Any]:
        return as_layer(given) if isinstance(given, Mapping) else read_layer(find_config(fspath(given)), trust_code)

    layers = list(map(layer, config if isinstance(config, list | tuple) else [config]))
    return parse_config(layers, as_flags(overrides or {}), trust_code=trust_code)
