"""Reads and writes the rotary position options of a published config."""

from typing import Any

from triptych.core import CoreConfig
from triptych.errors import require
from triptych.pretrained.published import Published

_FIXED = {
    "partial_rotary_factor": 1,
    **{"low_freq_factor": 1, "high_freq_factor": 4, "beta_fast": 32, "beta_slow": 1, "truncate": True},
    **dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim"]),
}


def read_rotary(model: Published) -> dict[str, Any]:
    """Returns a published model's rotary options as settings of the core."""
    theirs = model.config
    options = theirs | (theirs.get("rope_scaling") or theirs.get("rope_parameters") or {})
    kind = options.get("rope_type") or options.get("type") or "default"
    require(kind in ("default", "yarn", "llama3"), f"{model.name}: Triptych cannot reproduce its rope_type {kind!r}.")
    for name, value in _FIXED.items():
        require(options.get(name) in (None, value), f"{model.name}: Triptych cannot reproduce its {name}.")
    settings = {"positions": "rotary", "rotary_base": float(options.get("rope_theta", 10_000))}
    if kind == "default":
        return settings
    length = options.get("original_max_position_embeddings", theirs["max_position_embeddings"])
    return settings | {"rotary_scaling": kind, "yarn_factor": float(options["factor"]), "yarn_length": length}


def rotary_options(core: CoreConfig) -> dict[str, Any]:
    """Returns the rotary options for config.json, in the older spelling that every version of transformers reads."""
    scaling = {
        "rope_type": core.rotary_scaling,
        "factor": core.yarn_factor,
        "original_max_position_embeddings": core.yarn_length,
        **({"low_freq_factor": 1.0, "high_freq_factor": 4.0} if core.rotary_scaling == "llama3" else {}),
    }
    return {"rope_theta": core.at_layer(0).rotary_base or 10_000.0, "rope_scaling": core.yarn_factor and scaling}
