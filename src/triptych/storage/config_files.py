"""Finding and reading configs, and the code and data that they name."""

import filecmp
import glob
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from triptych._support import atomic
from triptych._support.ownership import RUN_HEADER, is_stored_run
from triptych._support.places import PRESETS
from triptych._support.plugins import Plugin, is_foreign
from triptych.errors import InputError, listing, require
from triptych.registry import TASKS, code_in, set_code
from triptych.storage.run_folder import RunFolder
from triptych.storage.yaml_files import read_yaml

logger = logging.getLogger(__name__)

PLUGIN_SECTIONS = ("attention", "feedforward_layer", "network", "loss", "optimizer")
_TRUSTED = re.compile(
    r"[\w:,-]*|lightning\.pytorch\.(callbacks|loggers|strategies|profilers|accelerators|plugins(\.environments)?)\.[A-Z]\w*"
)
_PLAIN_WORDS = re.compile(r"[\w\s,'\[\]]*")
_SECTIONS = {"model", "core", *TASKS, *PLUGIN_SECTIONS}
_HARMLESS_KEYS = ("default_root_dir", "save_dir", "dirpath", "filename", "monitor")


class StoredSettings(dict[str, Any]):
    """A config that a run wrote. It is complete, so it takes nothing from the model that it names as pretrained."""


class Preset(dict[str, Any]):
    """A config that comes with Triptych."""


def find_config(name: str) -> Path:
    """Finds the file of this name or, if there is none, the preset."""
    for path in (Path(name).expanduser(), PRESETS / name, PRESETS / f"{name}.yaml"):
        if path.is_file():
            return path
    presets = sorted(preset.name for preset in PRESETS.glob("*.yaml"))
    raise InputError(f"{name} is neither a file nor a preset. The presets are {listing(presets, 30)}.")


def read_config(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    require(isinstance(settings, dict), f"{path} is not a config: it should hold keys such as task, model and data.")
    find_moved_code(settings, path.parent)
    if is_stored_run(path):
        return StoredSettings(settings)
    return Preset(settings) if PRESETS.resolve() in path.resolve().parents else settings


def write_run_config(path: Path, settings: dict[str, Any]) -> None:
    atomic.write_text(path, RUN_HEADER + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def copy_code(settings: dict[str, Any], run: Path) -> None:
    """Keeps the user's files beside the checkpoints that need them."""
    for plugin in code_in(settings).values():
        if plugin.file and not (copy := _copy_of(plugin, run)).exists():
            copy.parent.mkdir(exist_ok=True)
            with atomic.replacing(copy) as file:
                file.write(plugin.load().text)


def find_moved_code(settings: dict[str, Any], folder: Path) -> None:
    """A file that is not where `settings` say is looked for beside their config, and among its run's copies."""
    for key, plugin in code_in(settings).items():
        if ".py:" in str(plugin.source) and plugin.file and not is_at_hand(plugin.file, folder):
            for file in filter(Path.is_file, (folder / plugin.file, _copy_of(plugin, folder))):
                set_code(settings, key, f"{file}:{plugin.symbol}", plugin.sha256)


def is_at_hand(file: Path, folder: Path) -> bool:
    """Tells whether the working directory has the file. That one wins over the one beside the config, in `folder`."""
    if file.is_file() and (folder / file).is_file() and not filecmp.cmp(file, folder / file, shallow=False):
        logger.warning(f"{file.resolve()} is used, and not {folder / file}, which differs: give a full path to choose.")
    return file.exists()


def _copy_of(plugin: Plugin, run: Path) -> Path:
    return RunFolder(run).last_checkpoint.with_name(f"code-{str(plugin.sha256)[:16]}.py")


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def foreign_code(settings: dict[str, Any]) -> str | None:
    """Finds the first value that may import code from outside Triptych and Lightning when the config is parsed.

    The parser also reads settings out of strings and files, so only plain words and Lightning's own classes pass.
    """
    flat = flatten(settings)
    suspects = [flat["task"]] if "." in str(flat.get("task")) else []
    for key, value in flat.items():
        first, last = key.split(".")[0], key.split(".")[-1]
        # A section that is given as a string may hide anything.
        if (
            key == "trainer"
            or (first == "model" and (last in _SECTIONS or (last == "source" and is_foreign(value))))
            or (first == "model" and last.rstrip("+") == "mixer" and not _PLAIN_WORDS.fullmatch(str(value)))
        ):
            suspects.append(value)
    in_trainer = _strings({key: value for key, value in settings.items() if str(key).startswith("trainer")})
    suspects += [text for text in in_trainer if not _TRUSTED.fullmatch(text)]
    return next((str(value) for value in suspects if value), None)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in _HARMLESS_KEYS or not isinstance(item, str):
                yield from _strings(item)


def read_layer(path: Path, trust_code: bool, *, is_stored: bool = False) -> dict[str, Any]:
    layer = read_config(path)
    is_in_a_run = path == (run := RunFolder(path.parent)).config and (
        run.model.exists() or run.last_checkpoint.exists()
    )
    if (is_stored or is_in_a_run or is_stored_run(path)) and not trust_code:
        name = foreign_code(layer)
        require(name is None, f"{path} names {name}, which may import code. If you trust it, add --trust_code.")
    if is_stored:
        relocate_data(layer, path.parent)
    return layer


_FOLDERS_ABOVE_A_RUN = 5


def relocate_data(settings: dict[str, Any], run: Path) -> None:
    """Points a stored config's data paths at where the data is now, if it has moved together with the run."""
    data = settings.get("data")
    for section in [data, *data.values()] if isinstance(data, dict) else []:
        if isinstance(section, dict) and isinstance(section.get("path"), str):
            section["path"] = data_places(section["path"], run)[0]


def data_places(stored: str, run: Path) -> list[str]:
    """Lists where a run's data may be: at its stored path, or at a tail of that path in a folder above the run."""
    path, run = Path(stored), run.resolve()
    if not path.is_absolute():
        return [stored]
    folders = [run, *run.parents[:-1][:_FOLDERS_ABOVE_A_RUN]]
    moved = (folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)) for folder in folders)
    return list(dict.fromkeys(map(str, filter(_holds_data, (path, *moved))))) or [stored]


def _holds_data(path: Path) -> bool:
    """A corpus may also be named by the stem of its two sides, and a run is often named after its data."""
    try:
        exists = path.exists() or any(path.parent.glob(f"{glob.escape(path.name)}.*"))
        return exists and not is_stored_run(RunFolder(path).config)
    except OSError:
        return False


def named_configs(paths: Sequence[Path], trust_code: bool) -> dict[str, dict[str, Any]]:
    """Reads a study's configs, each under the name that the folder of its runs gets."""
    configs = {path.parent.name if path.stem == "config" else path.stem: read_layer(path, trust_code) for path in paths}
    if len(configs) != len(paths):
        raise InputError("Two configs have the same name, and their runs would share a folder: rename one.")
    return configs
