"""Parses configs and flags into typed sections. They follow LightningCLI, with `task` choosing the classes."""

import argparse
import itertools
import json
import re
from collections.abc import Collection, Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from lightning import Trainer

from triptych._support.plugins import Plugin, entries, is_foreign
from triptych.errors import InputError, listing, require
from triptych.registry import TASKS, TaskSpec, find_task
from triptych.runs.callbacks import PanelConfig
from triptych.runs.checkpoints import CheckpointConfig
from triptych.runs.entries import split_config, split_flags
from triptych.runs.keys import keys_of, require_known, require_sections, task_of, without_empty_sections
from triptych.runs.trainer import DEFAULTS
from triptych.runs.wandb_connection import WandbConfig
from triptych.storage.config_files import Preset, StoredSettings, flatten
from triptych.storage.upgrade import upgrade_settings
from triptych.training.fine_tuning import inherited_settings, open_origin

jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)

RULES_KEY = re.compile(r"data\.(\w+\.)?rules")
_NAMES_A_MODEL = re.compile(r"model\.(pretrained|teacher)|data\.(\w+\.)?labelled_by")
_COUNTS_OR_SHARES = {
    **{f"limit_{stage}_batches": int | float | None for stage in ("train", "val", "test", "predict")},
    "val_check_interval": int | float | str | timedelta | dict[str, int] | None,
}
"""Lightning's own type hints may list float first, depending on the order of imports, which turns 1 into 1.0."""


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
    parser.add_argument(
        "--size", type=float, default=1.0, help="Multiplies the width. The depth, the steps and the rates follow it."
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
    """Gives each setting's default as a plain value, by its dotted key."""
    parser = build_parser(spec)
    return flatten(_plain(parser, parser.get_defaults()))


def _plain(parser: jsonargparse.ArgumentParser, parsed: Any) -> dict[str, Any]:
    return json.loads(parser.dump(parsed, format="json", skip_unset=False))


def parse_sections(
    layers: Sequence[dict[str, Any]], overrides: Sequence[str] = (), *, trust_code: bool = False
) -> dict[str, Any]:
    """Returns the fields of a `Config`. Each layer overrides those before it, and the flags come last."""
    task_name = task_of(layers, overrides)
    require(task_name, "No task is set: start from a preset, as in --config vit.yaml, or put `task:` in your config.")
    spec = find_task(str(task_name))
    parser = build_parser(spec)
    try:
        parsed, set_by = _merged(spec, layers, overrides, trust_code)
        _make_paths_absolute(parsed)
        parsed.update(jsonargparse.Namespace(spec.stored))
        _pin_code(parsed)
        parsed.trainer.max_time = _as_clock(parsed.trainer.max_time)
        trainer_settings = _plain(parser, parsed)["trainer"]
        sections = vars(parser.instantiate(parsed))
    except (argparse.ArgumentError, TypeError, ValueError, OverflowError) as error:
        raise _as_one_line(error) from error
    require(0 <= parsed.seed_everything < 2**32, "seed_everything must be from 0 to 4294967295.")
    flagged = frozenset(key for key, layer in set_by.items() if layer is overrides)
    own = frozenset(key for key, layer in set_by.items() if not isinstance(layer, Preset | StoredSettings))
    trainer = {"trainer": dict(vars(sections["trainer"])), "trainer_settings": trainer_settings}
    return sections | trainer | {"flagged": flagged, "written": own - flagged}


def _merged(
    spec: TaskSpec, layers: Sequence[dict[str, Any]], overrides: Sequence[str], trust_code: bool
) -> tuple[Any, dict[str, Any]]:
    """Applies the layers and the flags in turn, and also returns which of them has last changed each setting.

    The settings of `model.pretrained` come just before the last of those that names it.
    """
    parser = build_parser(spec)
    parsed, set_by = parser.get_defaults(), dict[str, Any]()
    require_known(keys := keys_of(layers, overrides), known := list(parsed.keys()), spec.name)
    require_sections(layers, overrides, known)
    layers = [without_empty_sections(layer, known) for layer in layers]
    layers = [upgrade_settings(own, spec.options_type) if isinstance(own, StoredSettings) else own for own in layers]
    naming = [number for number, named in enumerate(keys) if "model.pretrained" in named]
    for number, layer in enumerate([*layers, overrides]):
        before, parsed = parsed, _overridden(parser, parsed, layer)
        if [number] == naming[-1:] and parsed.model.pretrained and not isinstance(layer, StoredSettings):
            origin = open_origin(parsed.model.pretrained, spec.name, trust_code=trust_code)
            before = _overridden(parser, before, inherited_settings(origin, before.data))
            parsed = _overridden(parser, before, layer)
        set_by |= {key: layer for key, value in parsed.items() if value != before.get(key)}
        set_by |= dict.fromkeys(filter(RULES_KEY.fullmatch, keys[number]), layer)  # Even an unchanged one is a choice.
    return parsed, set_by


def _make_paths_absolute(parsed: Any) -> None:
    for key in [key for key in parsed.keys() if re.fullmatch(r"data\.(\w+\.)?path", key)]:  # noqa: SIM118
        parsed[key] = _absolute_if_local(parsed[key])
    for key in list(filter(_NAMES_A_MODEL.fullmatch, parsed.keys())):
        if (name := parsed.get(key)) and Path(name).expanduser().is_dir():
            parsed[key] = _absolute_if_local(name)
    if (name := parsed.get("data.tokenizer")) and Path(name).expanduser().exists():
        parsed.data.tokenizer = _absolute_if_local(name)


def _overridden(parser: jsonargparse.ArgumentParser, parsed: Any, layer: Collection[str]) -> Any:
    """Returns the parsed settings with `layer` applied, which is a config's content or a list of flags."""
    if isinstance(layer, dict):
        settings, inside = split_config(layer, parsed)
        parsed = parser.parse_object(settings, namespace=parsed.clone())
    else:
        flags, inside = split_flags(layer, _load_value)
        parsed = parser.parse_args(_checked(flags), namespace=parsed.clone())
    for entry in inside:
        parsed = parser.parse_object({entry.setting: entry.added_to(parsed[entry.setting])}, namespace=parsed)
    return parsed


def _checked(flags: list[str]) -> list[str]:
    for before, word in itertools.pairwise(["", *flags]):
        is_value = before.startswith("-") and "=" not in before
        require(is_value or word.startswith("-"), f"{word} follows no option. A data set goes after --data.path.")
    # A wandb agent spells null as Python does.
    return [re.sub("=None$", "=null", flag) for flag in flags]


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
    return InputError(text[:400])
