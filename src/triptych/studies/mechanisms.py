"""Finds the mechanisms that `triptych bench` is given, checks them, and fits them to a task."""

import inspect
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from triptych._support.places import PRESETS
from triptych._support.plugins import Plugin, instantiate
from triptych.core import CoreConfig, Mixer
from triptych.core.mixers import MIXERS, NoMixing, args_for, find_mixer, without_declined
from triptych.errors import InputError, listing, require
from triptych.runs.config import Config
from triptych.studies.variants import Variant, read_variants
from triptych.testing.checker import LENGTHS, broken_invariants
from triptych.testing.invariants import CAUSALITY, EVERYWHERE

logger = logging.getLogger(__name__)

BASELINE, CONTROL = "softmax", "none"
_MIXER, _STEP = "model.core.mixer", "model.core.attention.source"


def known_mechanisms() -> dict[str, Variant]:
    mixers = {name: Variant(name, {_MIXER: name}) for name in MIXERS}
    return mixers | {variant.name: variant for variant in read_variants(PRESETS / "bench" / "mechanisms.yaml")}


def with_baseline(given: Sequence[str | Variant], name: str | None) -> tuple[list[Variant], str]:
    """Returns the mechanisms with the baseline among them, and its name. It may be one of those that are given."""
    mechanisms = find_mechanisms(given)
    if named := [variant for variant in mechanisms if name in (variant.name, variant.label)]:
        return mechanisms, named[0].name
    found = _find(name or BASELINE, known_mechanisms())
    require(len(found) == 1, f"--baseline takes one mechanism: give {name} as a mechanism, and one of its names here.")
    return find_mechanisms([*found, *given]), found[0].name


def find_mechanisms(given: Sequence[str | Variant]) -> list[Variant]:
    """Returns each given mechanism once, without the baseline and the control."""
    known, found = known_mechanisms(), dict[str, Variant]()
    for entry in given:
        variants = [entry] if isinstance(entry, Variant) else _find(entry, known)
        for variant in variants:
            if variant.name in (BASELINE, CONTROL):
                is_plain = not variant.own_label and variant.own in ({}, {_MIXER: variant.name})
                is_plain |= variant == known[variant.name]
                require(is_plain, f"{variant.name} is in every bench as it is: give your variant another name.")
            else:
                for key in variant.own:
                    require(
                        key.startswith("model."),
                        f"{variant.name} sets {key}, but all mechanisms share their data and their training time. Give "
                        f"--{key} to the command, or use `triptych ablate`.",
                    )
                earlier = found.setdefault(variant.name, variant)
                require(earlier == variant, f"Two mechanisms are named {variant.name}: name them in a YAML file.")
    labels = [variant.label for variant in (known[BASELINE], known[CONTROL], *found.values())]
    for label in labels:
        require(labels.count(label) == 1, f"Two mechanisms would be shown as {label}: give one another `name`.")
    return list(found.values())


def _find(name: str, known: dict[str, Variant]) -> list[Variant]:
    if name in known:
        return [known[name]]
    if name.lower().endswith((".yaml", ".yml")):
        return read_variants(Path(name).expanduser())
    if name.startswith("["):
        return [Variant(name.replace(" ", ""), {_MIXER: name})]
    require(
        "." in name,
        f"{name} is no mechanism. Give one of {listing(known, 30)}, your own as FILE.py:Class, or a YAML file of "
        "named settings.",
    )
    found = (plugin := Plugin(source=name)).find()
    return [Variant(plugin.symbol, {_MIXER if inspect.isclass(found) and issubclass(found, Mixer) else _STEP: name})]


def check_mechanism(variant: Variant, config: Config) -> None:
    """Checks a user's classes at greater lengths than a run does, and refuses one that leaks the future."""
    core = config.core
    mixers = dict.fromkeys(find_mixer(entry) for entry in core.mixers if entry.source not in MIXERS)
    for mixer in mixers:
        _require_convolution_argument(mixer, core)
    checked: list[tuple[Any, dict[str, Any], Collection[str]]] = [(m, args_for(m, core), m.kinds) for m in mixers]
    if (step := core.attention).source:
        checked.append((step.find(), step.args, step.kinds or EVERYWHERE))
    for found, args, kinds in checked:
        for failure in broken_invariants(found, args, core, kinds, length=LENGTHS[-1]):
            if failure.invariant == CAUSALITY:
                raise InputError(f"{variant.name} leaks the future, so it would get no verdict. It breaks {failure}.")
            logger.warning(f"{variant.name} {failure.verb} {failure}. Its scores may not mean what they seem to.")


def _require_convolution_argument(mixer: type[Mixer], core: CoreConfig) -> None:
    """A subclass that hides the argument would keep the convolution which its built-in parent goes without."""
    parent = next((base for base in mixer.__mro__ if base in MIXERS.values() and _takes_convolution(base)), None)
    if parent and not _takes_convolution(mixer):
        built = instantiate(mixer, (without_declined(mixer, core), next(iter(mixer.kinds)), 0), args_for(mixer, core))
        require(
            getattr(built, "convolution", None) is None,
            f"{mixer.__name__} inherits the short convolution of {parent.__name__}, which no other mechanism gets. "
            "Add `convolution=4` to the arguments of its __init__ and pass that on, so that it can be turned off.",
        )


def _takes_convolution(mixer: type[Mixer]) -> bool:
    return "convolution" in inspect.signature(mixer).parameters


def fitted(variant: Variant, config: Config, without_rotary: str) -> Config:
    """Adapts a task's config to a mixer that cannot take its rotary positions, or that has its own convolution."""
    core, mixers = config.core, {find_mixer(entry) for entry in config.core.mixers} - {NoMixing}
    cannot_rotate = mixers and not any("rotary" in mixer.honours for mixer in mixers)
    if cannot_rotate and core.positions == "rotary" and "model.core.positions" not in variant.own:
        config = config.with_core(positions=without_rotary)
    # A task gives every mixer the same convolution, or none. One of its own would be measured in place of the mixer.
    convolving = list(filter(_takes_convolution, mixers))
    if convolving and all(issubclass(mixer, tuple(MIXERS.values())) for mixer in convolving):
        config = config.with_core(mixer_args={"convolution": 0} | core.mixer_args)
    return config
