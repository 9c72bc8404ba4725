"""Lists the built-in mixers by name, and builds the one that a config gives a layer."""

import inspect
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from triptych._support.plugins import Plugin, instantiate
from triptych.core.config import CoreConfig, CustomAttention, Kind
from triptych.core.mixer import Mixer
from triptych.core.mixers.delta import DeltaNet, GatedDeltaNet
from triptych.core.mixers.delta_product import DeltaProduct
from triptych.core.mixers.differential import DifferentialAttention
from triptych.core.mixers.forgetting import ForgettingAttention
from triptych.core.mixers.gla import GatedLinearAttention
from triptych.core.mixers.kda import KimiDeltaAttention
from triptych.core.mixers.latent import LatentAttention
from triptych.core.mixers.linear import LinearAttention
from triptych.core.mixers.mamba2 import Mamba2
from triptych.core.mixers.none import NoMixing
from triptych.core.mixers.sigmoid import SigmoidAttention
from triptych.core.multihead import MultiHeadAttention
from triptych.errors import InputError, listing, require

MIXERS: dict[str, type[Mixer]] = {
    "softmax": MultiHeadAttention,
    "none": NoMixing,
    "linear": LinearAttention,
    "gla": GatedLinearAttention,
    "mamba2": Mamba2,
    "delta": DeltaNet,
    "gated_delta": GatedDeltaNet,
    "kda": KimiDeltaAttention,
    "delta_product": DeltaProduct,
    "latent": LatentAttention,
    "differential": DifferentialAttention,
    "forgetting": ForgettingAttention,
    "sigmoid": SigmoidAttention,
}


class Option(NamedTuple):
    setting: str
    off: Any
    is_on: Callable[[CoreConfig], object]


def _switch(setting: str, off: Any) -> Option:
    return Option(setting, off, lambda core: getattr(core, setting))


OPTIONS = {
    "window": _switch("window", None),
    "rotary": Option("positions", "none", lambda core: core.positions == "rotary"),
    "position_bias": Option("positions", "none", lambda core: core.positions in ("alibi", "relative")),
    "key_value_heads": Option("key_value_heads", None, lambda core: core.key_value_heads not in (None, core.heads)),
    "qk_norm": _switch("qk_norm", False),
    "gated_output": _switch("gated_output", False),
    "attention_dropout": _switch("attention_dropout", 0.0),
    "attention_sinks": _switch("attention_sinks", False),
    "score_cap": _switch("score_cap", None),
}
"""A mixer may list these settings in `honours`. It may also list `attention`, to accept a user's step."""


def find_mixer(entry: Plugin) -> type[Mixer]:
    name = str(entry.source)
    require(
        name in MIXERS or "." in name, f"model.core.mixer takes {', '.join(MIXERS)} or FILE.py:Class, not {name!r}."
    )
    return MIXERS.get(name) or entry.find_class(Mixer)


def name_of(kind: type[Mixer]) -> str:
    return next((name for name, built_in in MIXERS.items() if built_in is kind), kind.__name__)


def build_mixer(core: CoreConfig, kind: Kind, layer: int) -> Mixer:
    """Builds one layer's mixer.

    If the layers have different mixers, each gets the options and arguments that it takes, and one that none takes is
    refused.
    """
    pattern = list(map(find_mixer, core.mixers))
    for name in core.mixer_args:
        is_taken = any(_takes(mixer, name) for mixer in pattern)
        mixers, hint = listing(map(name_of, pattern)), "--model.core.mixer_args '{}' clears a trained model's"
        require(is_taken, f"model.core.mixer_args.{name} is no argument of {mixers}. {hint}.")
    own, core = pattern[layer % len(pattern)], core.at_layer(layer)
    honoured = {option for mixer in set(pattern) - {NoMixing} for option in mixer.honours} - {"window"}
    require_honoured(own, core, kind, elsewhere=OPTIONS if core.mixer_declines else honoured)
    if "attention" not in own.honours:
        require(
            not core.attention.applies_to(kind, layer),
            f"The mixer {name_of(own)} of layer {layer} has no step for model.core.attention.source to replace: "
            "choose other layers with model.core.attention.layers.",
        )
        core = replace(core, attention=CustomAttention())
    return instantiate(own, (without_declined(own, core), kind, layer), args_for(own, core))


def args_for(mixer: type[Mixer], core: CoreConfig) -> dict[str, Any]:
    return {name: value for name, value in core.mixer_args.items() if _takes(mixer, name)}


def without_declined(mixer: type[Mixer], core: CoreConfig) -> CoreConfig:
    return replace(core, **{OPTIONS[name].setting: OPTIONS[name].off for name in declined(mixer, core)})


def declined(mixer: type[Mixer], core: CoreConfig) -> list[str]:
    """Lists the options that `core` turns on and that the mixer does not honour."""
    return [name for name, option in OPTIONS.items() if option.is_on(core) and name not in mixer.honours]


def require_honoured(mixer: type[Mixer], core: CoreConfig, kind: Kind, elsewhere: Collection[str] = ()) -> None:
    name, known = name_of(mixer), [*OPTIONS, "attention"]
    require(set(mixer.honours) <= set(known), f"{name}.honours takes some of {listing(known)}, not {mixer.honours}.")
    require(
        kind in mixer.kinds,
        f"The mixer {name} is for {listing(mixer.kinds)} only, and this model's {kind} would use it.",
    )
    if refused := [OPTIONS[option] for option in declined(mixer, core) if option not in elsewhere]:
        asked = " or ".join(f"model.core.{option.setting} {getattr(core, option.setting)}" for option in refused)
        flags = " ".join(f"--model.core.{option.setting} {_as_flag(option.off)}" for option in refused)
        hint = " In a trained model, set --model.core.mixer_declines true instead."
        hint += " A window can be given for each layer, as in [null,64]." * (OPTIONS["window"] in refused)
        hint += " Or have it act on that, and list it in its `honours`." * (mixer not in MIXERS.values())
        raise InputError(f"The mixer {name} cannot honour {asked}: set {flags}.{hint}")


def _takes(mixer: type[Mixer], argument: str) -> bool:
    parameters = list(inspect.signature(mixer).parameters.values())[3:]
    return any(parameter.name == argument or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def _as_flag(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
