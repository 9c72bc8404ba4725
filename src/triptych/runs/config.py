"""A run's config, as typed sections. Its plain forms, for files and for comparing, are derived from those."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from functools import cached_property
from os import PathLike, fspath
from typing import Any, Self

from triptych._support.ownership import is_stored_run
from triptych.core import CoreConfig
from triptych.data.loader import PlannedData
from triptych.registry import TaskSpec, code_in, find_task
from triptych.runs.ancestors import with_record
from triptych.runs.callbacks import PanelConfig
from triptych.runs.checkpoints import CheckpointConfig
from triptych.runs.parser import RULES_KEY, default_settings, parse_sections
from triptych.runs.size import at_size, times
from triptych.runs.wandb_connection import WandbConfig
from triptych.storage.config_files import flatten, read_config
from triptych.storage.run_folder import RunFolder
from triptych.storage.upgrade import upgrade_settings
from triptych.training.fine_tuning import check_origin, open_origin
from triptych.training.module import TaskModule
from triptych.training.task_config import TrainingConfig

_SECTIONS = ("task", "task_sha256", "seed_everything", "model", "data", "checkpoint", "wandb", "panels")


@dataclass(frozen=True, kw_only=True)
class Config:
    task: str
    task_sha256: str | None
    seed_everything: int
    size: float
    """The other fields have been brought to this size already, so it is not among the settings."""
    model: TrainingConfig
    data: Any
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    panels: PanelConfig
    trainer: dict[str, Any]
    """These are the Trainer's arguments, with its callbacks, loggers and plugins built."""
    trainer_settings: dict[str, Any]
    """These are the same as they were written, since a built object cannot be written back."""
    flagged: frozenset[str]
    """Flags have changed these settings."""
    written: frozenset[str]
    """The user's own configs have changed these settings. Presets and stored runs do not count."""
    trust_code: bool = False
    """Whether the code that a teacher's folder holds may be imported."""

    @cached_property
    def spec(self) -> TaskSpec:
        return find_task(self.task, self.task_sha256)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Gives every setting as a plain value, as config.yaml holds it."""
        sections = {name: getattr(self, name) for name in _SECTIONS} | {"trainer": self.trainer_settings}
        return json.loads(json.dumps(sections, default=_plain))

    @cached_property
    def flat(self) -> dict[str, Any]:
        """Gives the same by dotted key."""
        return flatten(self.settings)

    @property
    def defaults(self) -> dict[str, Any]:
        """Gives each setting's default, by dotted key."""
        return default_settings(self.spec)

    @property
    def core(self) -> CoreConfig:
        return self.model.core  # type: ignore[attr-defined]

    @property
    def pretrained(self) -> str | None:
        return getattr(self.model, "pretrained", None)

    @property
    def has_code(self) -> bool:
        """Tells whether the config names code of the user's."""
        return bool(code_in(self.settings))

    def with_core(self, **changes: Any) -> Self:
        return _with_value(self, ["model", "core"], replace(self.core, **changes))

    def with_trainer(self, **changes: Any) -> Self:
        return replace(self, trainer=self.trainer | changes, trainer_settings=self.trainer_settings | changes)

    def with_rules_of(self, run: RunFolder | None) -> Self:
        """A run reads and splits its data by the rules that it began with. A new one takes today's, from any config."""
        config, rules = self, self.defaults
        if run and is_stored_run(run.config):
            rules = rules | flatten(upgrade_settings(read_config(run.config), self.spec.options_type))
        for key in filter(RULES_KEY.fullmatch, self.flat.keys() - self.flagged - self.written):
            config = _with_value(config, key.split("."), rules[key])
        return config

    def default_epochs(self, data: PlannedData) -> int:
        return times(data.default_epochs, self.size)

    def build_data(self, run: RunFolder | None = None) -> PlannedData:
        """Builds the DataModule. `run` is the folder that the model will train in, if that is known."""
        origin = None
        if name := self.pretrained:
            check_origin(name, origin := open_origin(name, self.spec.name, run), self.model, self.data)
            is_resumed = run and run.last_checkpoint.is_file() and run.origin.is_dir()
            if not is_resumed and self.spec.build_data(self.data).excludes_seen:
                origin = with_record(name, origin)
        return self.spec.build_data(self.data, self.seed_everything, origin)

    def build_module(self, data: PlannedData) -> TaskModule[Any, Any]:
        module = self.spec.module_type(self.model, data)
        if module.teacher:
            module.teacher.trusts_code = self.trust_code
        return module


def parse_config(
    layers: Sequence[dict[str, Any]], overrides: Sequence[str] = (), *, trust_code: bool = False
) -> Config:
    """Each layer is the content of a config, and overrides those before it. `overrides` are flags, and come last."""
    return Config(**at_size(parse_sections(layers, overrides, trust_code=trust_code)), trust_code=trust_code)


def _with_value(section: Any, path: list[str], value: Any) -> Any:
    """Returns a copy of nested dataclasses, with `value` at `path`."""
    name, *rest = path
    return replace(section, **{name: _with_value(getattr(section, name), rest, value) if rest else value})


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {own.name: getattr(value, own.name) for own in fields(value) if own.init}
    return value.name if isinstance(value, Enum) else fspath(value) if isinstance(value, PathLike) else list(value)
