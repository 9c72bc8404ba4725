"""From configs and flags to typed settings. They follow LightningCLI, with `task` choosing the classes."""

import argparse
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import jsonargparse
import yaml
from lightning import Trainer

from triptych._support.ownership import is_stored_run
from triptych._support.plugins import Plugin, entries, is_foreign
from triptych.core import CoreConfig
from triptych.data.loader import PlannedData
from triptych.data.options import DataOptions, former_defaults
from triptych.data.trained_on import REFERENCE_FILE
from triptych.errors import InputError, listing, require
from triptych.registry import TASKS, TaskSpec, code_in, find_task
from triptych.runs.ancestors import recovered_record
from triptych.runs.callbacks import PanelConfig
from triptych.runs.checkpoints import CheckpointConfig
from triptych.runs.trainer import DEFAULTS
from triptych.runs.wandb_connection import WandbConfig
from triptych.storage.config_files import (
    Preset,
    StoredSettings,
    flatten,
    keys_of,
    read_config,
    require_known,
    task_of,
    without_empty_sections,
)
from triptych.storage.model_folder import StoredModel
from triptych.storage.run_folder import RunFolder
from triptych.training.fine_tuning import check_origin, inherited_settings, open_origin
from triptych.training.module import TaskModule
from triptych.training.task_config import TrainingConfig

jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)

_RULES = re.compile(r"data\.(\w+\.)?rules")
_COUNTS_OR_SHARES = {
    **{f"limit_{stage}_batches": int | float | None for stage in ("train", "val", "test", "predict")},
    "val_check_interval": int | float | str | timedelta | dict[str, int] | None,
}
"""Lightning's own type hints may list float first, depending on the order of imports, which turns 1 into 1.0."""


@dataclass(frozen=True)
class Config:
    settings: dict[str, Any]
    """This holds every setting as a plain value, as config.yaml does."""
    model: TrainingConfig
    data: Any
    trainer: dict[str, Any]
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    panels: PanelConfig
    flagged: frozenset[str] = frozenset()
    """Flags have changed these settings."""
    written: frozenset[str] = frozenset()
    """The user's own configs have changed these settings. Presets and stored runs do not count."""

    @cached_property
    def spec(self) -> TaskSpec:
        return find_task(self.settings["task"], self.settings["task_sha256"])

    @property
    def has_code(self) -> bool:
        """Tells whether the config names code of the user's."""
        return bool(code_in(self.settings))

    @property
    def defaults(self) -> dict[str, Any]:
        return default_settings(self.spec)

    def with_core(self, **changes: Any) -> Self:
        """Returns a copy with other plain values under `model.core`."""
        model: Any = self.model
        stored = self.settings["model"]
        settings = self.settings | {"model": stored | {"core": stored["core"] | changes}}
        return replace(self, settings=settings, model=replace(model, core=replace(model.core, **changes)))

    @property
    def core(self) -> CoreConfig:
        return self.model.core  # type: ignore[attr-defined]

    def build_data(self, run: RunFolder | None = None) -> PlannedData:
        """Builds the DataModule. `run` is the folder that the model will train in, if that is known."""
        origin = None
        if name := self.settings["model"].get("pretrained"):
            check_origin(name, origin := open_origin(name, self.spec.name, run), self.model, self.data)
            origin = self._with_record(name, origin, run)
        return self.spec.build_data(self.data, self.settings["seed_everything"], origin)

    def _with_record(self, name: str, origin: StoredModel, run: RunFolder | None) -> StoredModel:
        """Adds to `origin` the record of what it was trained on, which a run of an older format lacks."""
        is_resumed = run and run.last_checkpoint.is_file() and run.origin.is_dir()
        is_needless = self.data.rules == 2 or self.data.allow_seen or self.spec.data_type.is_generated  # type: ignore[attr-defined]
        is_needless |= origin.is_published and not Path(name, REFERENCE_FILE).is_file()
        if origin.trained_on or is_resumed or is_needless:
            return origin
        return replace(origin, trained_on=recovered_record(name, self.spec.name, parse_config))

    def with_rules_of(self, run: RunFolder | None) -> Self:
        """A run reads and splits its data by the rules that it began with. A new one takes today's, from any config."""
        stored = flatten(read_config(run.config)) if run and is_stored_run(run.config) else None
        config = self
        for key in flatten(self.settings):
            if _RULES.fullmatch(key) and key not in self.flagged | self.written:
                rules = DataOptions.rules if stored is None else stored.get(key, 2)
                config = replace(
                    config,
                    settings=_with_value(config.settings, key.split("."), rules),
                    data=_with_value(config.data, key.split(".")[1:], rules),
                )
        return config

    def build_module(self, data: PlannedData) -> TaskModule[Any, Any]:
        return self.spec.module_type(self.model, data)


def _with_value(section: Any, path: list[str], value: Any) -> Any:
    """Returns a copy of nested dicts or dataclasses, with `value` at `path`."""
    if not path:
        return value
    name, *rest = path
    if isinstance(section, dict):
        return section | {name: _with_value(section[name], rest, value)}
    return replace(section, **{name: _with_value(getattr(section, name), rest, value)})


def _load_value(text: str) -> Any:
    """YAML would take a column such as `# stars` for a comment, and so for null."""
    return text if text.lstrip().startswith("#") else jsonargparse.get_loader("yaml")(text)


@cache
def build_parser(spec: TaskSpec) -> jsonargparse.ArgumentParser:
    jsonargparse.set_loader("triptych", _load_value, (yaml.YAMLError,))
    parser = jsonargparse.ArgumentParser(
        usage=argparse.SUPPRESS, exit_on_error=False, add_help=False, allow_abbrev=False, parser_mode="triptych"
    )
    parser.add_argument("--task", type=str, default=spec.name, help=f"One of {listing(TASKS)}, or FILE.py:SPEC.")
    parser.add_argument("--task_sha256", type=str | None, help="Of the file of a task of your own. A run fills it in.")
    parser.add_argument(
        "--seed_everything", type=int, default=0, help="Seeds weights, batches, dropout and augmentation."
    )
    parser.add_class_arguments(spec.module_type.config_type, "model")
    parser.add_class_arguments(spec.data_type.options_type, "data")
    parser.add_class_arguments(CheckpointConfig, "checkpoint")
    parser.add_class_arguments(WandbConfig, "wandb")
    parser.add_class_arguments(PanelConfig, "panels")
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip=set(_COUNTS_OR_SHARES))
    for name, kind in _COUNTS_OR_SHARES.items():
        parser.add_argument(f"--trainer.{name}", type=kind, help="An integer counts batches; a float is their share.")
    parser.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})
    return parser


@cache
def default_settings(spec: TaskSpec) -> dict[str, Any]:
    parser = build_parser(spec)
    return _as_settings(parser, parser.get_defaults())


def _as_settings(parser: jsonargparse.ArgumentParser, parsed: Any) -> dict[str, Any]:
    return json.loads(parser.dump(parsed, format="json", skip_unset=False))


def parse_config(
    layers: Sequence[dict[str, Any]], overrides: Sequence[str] = (), *, trust_code: bool = False
) -> Config:
    """Each layer is the content of a config, and overrides those before it. `overrides` are flags, and come last.

    The settings of `model.pretrained` come just before the last of those that names it.
    """
    task_name = task_of(layers, overrides)
    require(task_name, "No task is set: start from a preset, as in --config vit.yaml, or put `task:` in your config.")
    assert task_name is not None
    spec = find_task(task_name)
    parser = build_parser(spec)
    parsed = parser.get_defaults()
    if any(isinstance(layer, StoredSettings) for layer in layers):
        parsed.update(jsonargparse.Namespace(dict(former_defaults(spec.data_type.options_type, "data."))))
    require_known(keys := keys_of(layers, overrides), list(parsed.keys()), spec.name)
    layers = [without_empty_sections(layer, list(parsed.keys())) for layer in layers]
    naming = [number for number, named in enumerate(keys) if "model.pretrained" in named]
    set_by: dict[str, Any] = {}
    try:
        for number, layer in enumerate([*layers, overrides]):
            before, parsed = parsed, _overridden(parser, parsed, layer)
            if [number] == naming[-1:] and parsed.model.pretrained and not isinstance(layer, StoredSettings):
                origin = open_origin(parsed.model.pretrained, spec.name, trust_code=trust_code)
                before = _overridden(parser, before, inherited_settings(origin, before.data))
                parsed = _overridden(parser, before, layer)
            set_by |= {key: layer for key, value in parsed.items() if value != before.get(key)}
            set_by |= dict.fromkeys(filter(_RULES.fullmatch, keys[number]), layer)  # Even an unchanged one is a choice.
        for key in [key for key in parsed.keys() if re.fullmatch(r"data\.(\w+\.)?path", key)]:  # noqa: SIM118
            parsed[key] = _absolute_if_local(parsed[key])
        if (name := parsed.get("model.pretrained")) and Path(name).expanduser().is_dir():
            parsed.model.pretrained = _absolute_if_local(name)
        parsed.update(jsonargparse.Namespace(spec.stored))
        _pin_code(parsed)
        parsed.trainer.max_time = _as_clock(parsed.trainer.max_time)
        settings = _as_settings(parser, parsed)
        built = parser.instantiate(parsed)
    except (argparse.ArgumentError, TypeError, ValueError, OverflowError) as error:
        raise _as_one_line(error) from error
    require(0 <= settings["seed_everything"] < 2**32, "seed_everything must be from 0 to 4294967295.")
    flagged = frozenset(key for key, layer in set_by.items() if layer is overrides)
    own = frozenset(key for key, layer in set_by.items() if not isinstance(layer, Preset | StoredSettings))
    sections = built.model, built.data, dict(vars(built.trainer)), built.checkpoint, built.wandb, built.panels
    return Config(settings, *sections, flagged, own - flagged)


def _overridden(parser: jsonargparse.ArgumentParser, parsed: Any, layer: Collection[str]) -> Any:
    """Returns the parsed settings with `layer` applied, which is a config's content or a list of flags."""
    if isinstance(layer, dict):
        return parser.parse_object(dict(layer), namespace=parsed.clone())
    # A wandb agent spells null as Python does.
    return parser.parse_args([re.sub("=None$", "=null", flag) for flag in layer], namespace=parsed.clone())


def _absolute_if_local(path: str) -> str:
    """Makes a local path absolute, so that the run resumes from any directory."""
    local = Path(path).expanduser()
    return str(local.resolve()) if path and (local.exists() or any(local.parent.glob(f"{local.name}.*"))) else path


def _pin_code(parsed: Any) -> None:
    """Records which version of the user's code this is, so that a run is never continued with another."""
    for key in [key for key in parsed.keys() if re.fullmatch(r"model\..+\.sha256", key)]:  # noqa: SIM118
        plugin = parsed[section := key.removesuffix(".sha256")]
        plugin.source, plugin.sha256 = _pinned(plugin.source, f"{section}.source")
    core = parsed.model.core
    pinned = [_pinned(name, "model.core.mixer") if "." in name else (name, None) for name in entries(core.mixer)]
    core.mixer = pinned[0][0] if len(pinned) == 1 else [source for source, _ in pinned]
    core.mixer_sha256 = [sha256 for _, sha256 in pinned] if any(sha256 for _, sha256 in pinned) else None


def _pinned(source: str | None, key: str) -> tuple[str | None, str | None]:
    """Returns the source with an absolute path, and its hash."""
    if source is None:
        return None, None
    try:
        (found := Plugin(source=source)).find()
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    source = f"{found.file.resolve()}:{found.symbol}" if found.file else source
    return source, found.load().sha256 if is_foreign(source) else None


def _as_clock(budget: Any) -> Any:
    """Lightning also takes {"hours": 2}, which the parser cannot write back."""
    span = timedelta(**budget) if isinstance(budget, dict) else budget
    if not isinstance(span, timedelta):
        return budget
    return f"{span.days:02}:{span.seconds // 3600:02}:{span.seconds // 60 % 60:02}:{span.seconds % 60:02}"


def _as_one_line(error: BaseException) -> InputError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, InputError):
            return cause
        cause = cause.__cause__
    text = " ".join(str(error).split())
    key = re.search(r'key "([\w.]+)"', text)
    value = re.search(r"(?:Given|Got) value: (.*?)(?: Subtypes:.*| - .*)?$", text)
    expected = dict.fromkeys(re.findall(r"Expected an? (?:<class '(\w+)'>|typing\.Literal(\[.*?\]))", text))
    kinds = [f"one of {choices[1:-1]}" if choices else name.replace("NoneType", "null") for name, choices in expected]
    if key and value and kinds:
        return InputError(f"{key[1]} cannot be {value[1]}: it takes {' or '.join(kinds)}.")
    stray = " A data set goes after --data.path." * ("nrecognized arguments" in text)
    return InputError(text[:400] + stray)
