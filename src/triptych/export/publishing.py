"""Writes a model in the layout of transformers.

Each model family writes its nearest config, which is then read back. The family fits if no setting has changed.
"""

import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from triptych.core import CoreConfig
from triptych.data.description import TextDescription
from triptych.errors import InputError, require
from triptych.export.remote_code import draft_with_code, require_same_logits
from triptych.models.predictor import Predictor
from triptych.pretrained.published import DRAFT, Draft, Published
from triptych.pretrained.weights import WEIGHT_FILES, Writing
from triptych.registry import code_in
from triptych.storage.checksums import pack_tensors

logger = logging.getLogger(__name__)

_TRAINING_ONLY = ("dropout", "attention_dropout", "stochastic_depth", "backend")
_MISFITS_NAMED = 6


def write_published(predictor: Predictor, folder: Path) -> Draft:
    """Writes the model as a class of transformers or, if none fits and its task can, with modelling code of its own."""
    try:
        return _write_as_family(predictor, folder)
    except _NoFamilyFits as misfit:
        if not predictor.modeling:
            raise
        logger.info(f"{misfit} So the export carries its own code, and loads with trust_remote_code=True.")
    _write_files(draft := draft_with_code(predictor), folder)
    require_same_logits(predictor, folder)
    return draft


class _NoFamilyFits(InputError):
    pass


def _write_as_family(predictor: Predictor, folder: Path) -> Draft:
    """Writes the model as the family that it stems from or, failing that, as the first family that fits."""
    for key, plugin in code_in({"model": asdict(predictor.config)}).items():
        raise _NoFamilyFits(f"{key.partition('-')[0]} is {plugin.source}, and no class of transformers runs your code.")
    kinds = sorted(predictor.spec.families, key=lambda kind: kind != predictor.family)
    misfits: dict[str, list[str]] = {}
    for kind in kinds:
        family = predictor.spec.family(kind)
        if family.publish is None or (family.imposes_tokenizer and kind != predictor.family):
            continue
        draft = _draft(predictor, kind)
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            _write_files(draft, Path(trial))
            theirs, *_ = family.describe(Published(DRAFT, Path(trial)))
        if found := list(_differences(draft.config, theirs)):
            misfits[kind] = found
            continue
        try:
            family.convert(weights := Writing(draft.weights, family.backbone), draft.config, draft.description)
        except InputError as error:
            misfits[kind] = [str(error).rstrip(".")]
            continue
        (folder / WEIGHT_FILES[0]).write_bytes(pack_tensors(weights.finish(), format="pt"))
        _write_files(draft, folder)
        return draft
    require(misfits, f"transformers has no model for the {predictor.task} task: export without --format.")
    nearest = predictor.family if predictor.family in misfits else min(misfits, key=lambda kind: len(misfits[kind]))
    named, others = misfits[nearest][:_MISFITS_NAMED], misfits[nearest][_MISFITS_NAMED:]
    if others:
        named.append(f"and {len(others)} more")
    raise _NoFamilyFits(
        f"No model of transformers fits these settings. For the nearest, {nearest}: {'; '.join(named)}."
    )


def _draft(predictor: Predictor, kind: str) -> Draft:
    family, data = predictor.spec.family(kind), predictor.description
    config = replace(predictor.config, core=_explicit(predictor.config.core))
    weights = dict(predictor.network.state_dict())
    draft = Draft(config, data, predictor.tokenizer, weights, predictor.temperature, kind == predictor.family)
    options: dict[str, Any] = {"model_type": kind, "architectures": [family.architectures[-1]], "dtype": "float32"}
    if isinstance(data, TextDescription):
        ids = {"pad_token_id": data.control.pad, "bos_token_id": data.control.start, "eos_token_id": data.control.end}
        options |= ids | {"vocab_size": data.vocabulary_size}
    assert family.publish is not None
    draft.files["config.json"] = options | family.publish(draft)
    return draft


def _write_files(draft: Draft, folder: Path) -> None:
    for name, content in draft.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())


def _explicit(core: CoreConfig) -> CoreConfig:
    """Returns the same config with its defaults written out."""
    return replace(
        core,
        feedforward=core.feedforward or 4 * core.width,
        attention_width=core.attention_width or core.width,
        key_value_heads=core.key_value_heads or core.heads,
        norm_epsilon=core.norm_epsilon or (1e-6 if core.norm == "rms" else 1e-5),
    )


def _differences(ours: Any, theirs: Any) -> Iterator[str]:
    own, other = _settings(ours, theirs), _settings(theirs, theirs)
    for key in own:
        # A setting that one side lacks follows from another setting, whose difference is reported.
        if own[key] != other.get(key, own[key]):
            yield f"model.{key} is {_text(own[key])}, not {_text(other[key])}"


def _settings(config: Any, like: Any) -> dict[str, Any]:
    """Returns the settings that affect the outputs, in a normal form so that two configs can be compared."""
    core = _explicit(config.core)
    settings = {field.name: getattr(config, field.name) for field in fields(like)}
    settings |= {f"core.{field.name}": getattr(core, field.name) for field in fields(core)}
    layers = [core.at_layer(layer) for layer in range(core.layers)]
    patterns: dict[str, list[Any]] = {
        "core.window": [layer.window for layer in layers],
        "core.rotary_base": [float(layer.rotary_base or 10_000) for layer in layers],  # type: ignore[arg-type]
        "core.mixer": [entry.source for entry in core.mixers],
    }
    settings |= {key: values[0] if len(set(values)) == 1 else values for key, values in patterns.items()}
    if "decoder_layers" in settings:
        settings["decoder_layers"] = settings["decoder_layers"] or core.layers
    unused = {"core", "network", "search", "separate_documents", "core.attention", "core.feedforward_layer"}
    unused |= {f"core.{name}" for name in _TRAINING_ONLY}
    if core.positions != "rotary":
        unused |= {"core.rotary_base", "core.yarn_factor", "core.yarn_length"}
    if not core.yarn_factor:
        unused.add("core.rotary_scaling")
    if core.norm == "rms":
        unused.add("core.norm_bias")
    if core.bias:
        unused.add("core.qkv_bias")
    return {key: value for key, value in settings.items() if key not in unused}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
