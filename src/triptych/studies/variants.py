"""Defines the variants of a study, as combinations of varied values or as named settings from a file."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from triptych._support.plugins import Plugin
from triptych.errors import require
from triptych.storage.config_files import flatten, is_at_hand
from triptych.storage.yaml_files import read_yaml

MAX_RUNS = 10_000
Variation = tuple[str, list[str]]


@dataclass(frozen=True)
class Variant:
    """Holds one variant's settings. Keys are dotted, and values are written as on the command line."""

    own_name: str = ""
    own: dict[str, str] = field(default_factory=dict)
    varied: dict[str, str] = field(default_factory=dict)
    """These settings come from --vary. Unlike those in `own`, they are dropped if they cannot apply to this variant."""
    own_label: str = ""
    is_control: bool = False
    keys: Sequence[str] = ()
    """Lists every key that the study varies."""

    @property
    def name(self) -> str:
        return self._named(self.own_name)

    @property
    def label(self) -> str:
        """Returns the name that reports show."""
        return self._named(self.own_label or self.own_name)

    @property
    def flags(self) -> list[str]:
        return [f"--{key}={value}" for key, value in (self.own | self.varied).items()]

    def without(self, keys: Sequence[str]) -> "Variant":
        fewer = replace(self, varied={key: value for key, value in self.varied.items() if key not in keys})
        return fewer if fewer.name else self

    def _named(self, start: str) -> str:
        ends = [key.rpartition(".")[2] for key in self.keys]
        short = {key: end if ends.count(end) == 1 else key for key, end in zip(self.keys, ends, strict=True)}
        return ", ".join(filter(None, [start, *(f"{short[key]}={value}" for key, value in self.varied.items())]))


def parse_variation(text: str) -> Variation:
    """Parses KEY=a,b,c. A comma inside brackets belongs to its value."""
    key, _, listed = text.removeprefix("--").partition("=")
    values, depth = [""], 0
    for character in listed:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    key, values = key.strip(), [value.strip() for value in values]
    require(key and all(values), f"--vary takes KEY=a,b,c, not {text!r}.")
    return key, values


def combine(named: Sequence[Variant], variations: Sequence[Variation]) -> list[Variant]:
    """Combines each named variant with every combination of the varied values."""
    require(named or variations, "A study needs a setting to --vary, or a file of --variants.")
    keys = [key for key, _ in variations]
    require(len(set(keys)) == len(keys), "--vary names a key twice: list all its values in one --vary.")
    for key, values in variations:
        require(len(set(values)) == len(values), f"--vary {key}={','.join(values)} repeats a value.")
        require(key not in ("seed_everything", "task"), f"--vary cannot take {key}: use --seeds, or several --config.")
        for variant in named:
            require(not overlaps(key, variant.own), f"{variant.name} sets {key}, so --vary cannot take it.")
    count = max(1, len(named)) * math.prod(len(values) for _, values in variations)
    require(count <= MAX_RUNS, f"This study has {count:,} variants, past the limit of {MAX_RUNS:,} runs.")
    variants = (
        replace(variant, varied=applicable(dict(zip(keys, values, strict=True))), keys=keys)
        for variant in named or [Variant()]
        for values in itertools.product(*(values for _, values in variations))
    )
    return list({variant.name: variant for variant in variants}.values())


def overlaps(key: str, others: Mapping[str, str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def applicable(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings of a user's class wherever the built-in part is used, since they have no effect there."""
    built_in = [
        key.removesuffix("source")
        for key, value in settings.items()
        if key.endswith(".source") and value in (None, "null", "None")
    ]
    unused = tuple(section + name for section in built_in for name in ("args", "layers", "kinds", "allow_leak"))
    return {key: value for key, value in settings.items() if not key.startswith(unused)}


def read_variants(path: Path) -> list[Variant]:
    """Reads a YAML file that maps names to settings. A setting called `name` gives the label that reports show."""
    require(path.is_file(), f"{path} is not a file of variants: it does not exist.")
    content = read_yaml(path, has_names=True)
    shape = f"{path} should hold names, each with its settings, as in `alibi: {{model.core.positions: alibi}}`"
    require(content and isinstance(content, dict), f"{shape}.")
    variants = []
    for name, settings in content.items():
        require(settings is None or isinstance(settings, dict), f"{shape}, and {name} has {settings!r}.")
        own = {key: _flag_value(_found_beside(path, value)) for key, value in flatten(settings or {}).items()}
        variants.append(named_variant(str(name), own))
    return variants


def named_variant(name: str, settings: dict[str, str]) -> Variant:
    own = dict(settings)
    label = own.pop("name", "")
    label = "" if label == "null" else label
    require(name.strip(), "A variant needs a name.")
    for key in ("seed_everything", "task"):
        require(key not in own, f"The variant {name} cannot set {key}, which all variants share.")
    return Variant(name, own, own_label=label)


def _found_beside(path: Path, value: Any) -> Any:
    """Looks for a class's file beside the variants file, as a config does, if it is not in the working directory."""
    if isinstance(value, list):
        return [_found_beside(path, entry) for entry in value]
    if isinstance(value, str) and re.search(r"\.py:\w+$", value):
        file = Plugin(source=value).file
        if file and not is_at_hand(file, path.parent) and (path.parent / file).is_file():
            return str(path.parent / value)
    return value


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
