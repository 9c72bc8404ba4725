"""Hashes the code that prepares a data set, so that an edit to that code prepares the data again."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from triptych._support.imports import Module, find_modules, imported_names
from triptych._support.plugins import Plugin
from triptych._support.source_text import STARTED, require_module_unedited
from triptych.errors import InputError

_NOT_FOR_DATA = ("core", "testing", "inspection", "views", "training", "runs", "studies", "cli")
"""These packages take no part in preparing data. An edit to a mixer must not decode ImageNet again."""

_edited_specs: list[object] = []
"""Keeps the specs of edited modules alive, so that the new spec of a reloaded module gets another `id`."""


def version_of(kinds: Iterable[type]) -> str:
    """Returns a hash that changes with these classes' files, and with all that they import, directly or not."""
    parts, own, modules = list[object](), set[str](), set[Module]()
    for kind in kinds:
        parts.append(kind.__name__)
        top = kind.__module__.partition(".")[0]
        if top == "triptych":
            own.add(kind.__module__)
        elif top != "lightning" and top not in sys.stdlib_module_names:
            try:
                code = (plugin := Plugin.of(kind)).load()
            except InputError:  # The class's source is unknown, so no earlier process's data can be trusted.
                parts.append([os.getpid(), STARTED, id(kind)])
                continue
            parts.append(code.sha256)
            names = imported_names(code.text, code.module.__package__)
            names |= {kind.__module__} if code.module.__spec__ else set()
            folder = plugin.file.parent if plugin.file else None
            found = find_modules(names, lambda module: module.is_users, folder)
            own |= {module.name for module in found if module.is_ours}
            modules |= {module for module in found if not module.is_ours}
    modules |= set(filter(_prepares_data, find_modules(own, _prepares_data)))
    parts += [[module.name, _version(module)] for module in sorted(modules)]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _prepares_data(module: Module) -> bool:
    return module.is_ours and f"{module.name}.".split(".")[1] not in _NOT_FOR_DATA


def _version(module: Module) -> object:
    if module.is_library:  # Reading and following all that torch imports would take seconds.
        is_whole = module.is_package and not module.file.parents[1].joinpath("__init__.py").exists()
        files = sorted(module.file.parent.rglob("*.py")) if is_whole else [module.file]
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    version: list[object] = [hashlib.sha256(module.file.read_bytes()).hexdigest()]
    status = module.file.stat()
    if any(STARTED < moment <= time.time() for moment in (status.st_mtime, status.st_ctime)):
        # This process may hold the code from before the edit, so no other process may use what it prepares.
        loaded = sys.modules.get(module.name)
        if loaded and module.is_users:
            require_module_unedited(loaded)
        _edited_specs.append(spec := getattr(loaded, "__spec__", None))
        version += [os.getpid(), STARTED, id(spec)]
    return version
