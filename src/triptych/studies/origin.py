"""Says what was run, where and when, so that a reader can repeat a study or take it further."""

import hashlib
import json
import os
import platform
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

import torch

from triptych._support import atomic
from triptych._support.places import provenance
from triptych.registry import code_in
from triptych.studies.variants import Variant

_CLASS_FOLDER = re.compile(r"""(?<![^\s=,\['"])(?:[A-Za-z]:)?[/\\](?:(?!\.py:| --)[^=,'"])*[/\\](?=[^/\\]+\.py:\w)""")


@dataclass(frozen=True, kw_only=True)
class Command:
    """Holds a study's command line, or the one that does the same as its call from Python."""

    name: str
    arguments: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """An option of None or False is left out, True is a switch, and a list is given once for each entry."""
    overrides: Sequence[str] = ()
    variants: Sequence[Variant] = ()
    """These were given in Python, and a command line needs a file for them."""
    folder: Path = Path()
    tune: Sequence[float] = ()
    """The search started from these multiples of the rate, whether they were given or not."""

    def placed_in(self, folder: Path) -> Self:
        """Ties the command to the study's folder, and saves the variants there that have no file yet."""
        if not self.variants:
            return replace(self, folder=folder)
        named = {own.name: own.own | ({"name": own.own_label} if own.own_label else {}) for own in self.variants}
        text = json.dumps(named, indent=1, ensure_ascii=False) + "\n"  # JSON is YAML too.
        file = folder / f"variants-{hashlib.sha256(text.encode()).hexdigest()[:8]}.yaml"
        atomic.write_text(file, text)
        placed = replace(self, folder=folder, variants=())
        if self.name == "bench":
            return replace(placed, arguments=[*self.arguments, str(file)])
        return placed.changed(variants=file)

    def changed(self, *overrides: str, **options: Any) -> Self:
        """Sets options, and settings in the form --KEY=VALUE, in place of those that the command had."""
        keys, kept, flags = {flag.partition("=")[0] for flag in overrides}, [], iter(self.overrides)
        for flag in flags:
            if flag in keys:
                next(flags, None)  # Its value is the next word.
            elif flag.partition("=")[0] not in keys:
                kept.append(flag)
        return replace(self, options={**self.options, **options}, overrides=[*kept, *overrides])

    def __str__(self) -> str:
        words = ["triptych", self.name, *map(_portable, self.arguments)]
        for name, given in self.options.items():
            for value in given if isinstance(given, list) else [given]:
                if value is True:
                    words.append(f"--{name}")
                elif value is not None and value is not False:
                    text = _portable(str(value))
                    words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
        for flag in self.overrides:
            key, equals, value = flag.rpartition("=")
            words.append(key + equals + _portable(value) if ".py:" in value else flag)
        return " ".join(f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word) for word in words)


@dataclass(frozen=True)
class UsersCode:
    name: str
    file: str
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Origin:
    command: Command
    date: str
    machine: str
    versions: dict[str, str]
    commit: str | None
    code: Sequence[UsersCode] = ()


def find_origin(command: Command, settings: Sequence[Mapping[str, Any]], *, used_gpu: bool) -> Origin:
    """Describes a study that has just ended, given the settings of its arms."""
    code = [
        UsersCode(plugin.symbol, plugin.file.name if plugin.file else str(plugin.source), plugin.sha256 or "")
        for own in settings
        for plugin in code_in(own).values()
    ]
    machine = f"{processor()}, {os.cpu_count()} logical cores, {platform.system()}"
    if command.options.get("executor") == "slurm":
        machine = f"{'GPU' if used_gpu else 'CPU'} nodes of a SLURM cluster, submitted from {machine}"
    elif used_gpu and torch.cuda.is_available():
        machine = f"{torch.cuda.get_device_name()}, with {machine}"
    today = date.today().isoformat()
    return Origin(command=command, date=today, machine=machine, code=list(dict.fromkeys(code)), **provenance())


def without_folders(text: str) -> str:
    """Shortens each absolute path of a user's class to FILE.py:Class, since a report is read on other machines."""
    return _CLASS_FOLDER.sub("", text)


def _portable(word: str) -> str:
    """Writes an absolute path from the working directory or the home directory, if it lies in one of them."""
    for folder, start in ((Path.cwd(), ""), (Path.home(), "~/")):
        if folder != folder.parent and word.startswith(prefix := f"{folder}{os.sep}"):
            return start + word.removeprefix(prefix)
    return word


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine()
