"""Settings given in Python, which may hold classes, paths and arrays, as a config file or a flag would give them."""

import inspect
import json
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from triptych._support.plugins import Plugin
from triptych._support.source_text import require_as_written
from triptych.errors import require
from triptych.registry import TaskSpec
from triptych.storage.config_files import PLUGIN_SECTIONS, flatten


def as_layer(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key_for(key, value): _plain(key, value) for key, value in flatten(dict(settings)).items()}


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{key_for(key, value)}={as_text(key, value)}" for key, value in flatten(dict(settings)).items()]


def key_for(key: str, *values: object) -> str:
    """Adds `.source` to the key of a section, such as model.loss, if a class is given for the section itself."""
    return f"{key}.source" if key.rpartition(".")[2] in PLUGIN_SECTIONS and any(map(_is_code, values)) else key


def as_text(key: str, value: object) -> str:
    plain = _plain(key, value)
    return plain if isinstance(plain, str) else json.dumps(plain)


def require_classes_as_written(given: object) -> None:
    if isinstance(given, type):
        require_as_written(given)
    elif isinstance(given, Mapping | list | tuple):
        for part in given.values() if isinstance(given, Mapping) else given:
            require_classes_as_written(part)


def _is_code(value: object) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value)


def _plain(key: str, value: object) -> Any:
    def convert(thing: Any) -> Any:
        if isinstance(thing, PathLike):
            return fspath(thing)
        if isinstance(thing, TaskSpec):
            return thing.stored["task"]
        if _is_code(thing):
            return Plugin.of(thing).source
        require(hasattr(thing, "tolist"), f"{key} takes plain values and classes, not a {type(thing).__name__} object.")
        return thing.tolist()

    return json.loads(json.dumps(value, default=convert))
