"""A trained model under other `model.core` settings, as `evaluate` takes them."""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from triptych.errors import InputError, require
from triptych.evaluation.scorer import Model
from triptych.runs.checks import check_plugins
from triptych.runs.config import parse_config
from triptych.runs.leaks import check_changed_model
from triptych.runs.unused import RULES
from triptych.storage.config_files import flatten
from triptych.storage.model_folder import StoredModel
from triptych.training.fine_tuning import may_change
from triptych.training.module import module_from_stored_model
from triptych.training.unused_rules import Facts

logger = logging.getLogger(__name__)

PREFIX = "--model.core."


def split_flags(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separates the core's flags, each with its value, from the others."""
    core, others = list[str](), list[str]()
    current = others
    for word in overrides:
        current = (core if word.startswith(PREFIX) else others) if word.startswith("--") else current
        current.append(word)
    return core, others


def rewired(predictor: Model, name: str, flags: Sequence[str]) -> tuple[Model, dict[str, Any]]:
    """Gives a copy with the same weights wherever they fit, and the settings that have changed."""
    spec, old = predictor.spec, predictor.config
    config = parse_config([spec.stored | {"model": {"core": asdict(old.core)}}], flags)
    before, after = (flatten({"core": asdict(core)}) for core in (old.core, config.core))
    changes = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    changes = {key: value for key, value in changes.items() if not key.endswith("sha256")}
    require(changes, f"{name} has these settings already, so there is nothing to compare: leave them out.")
    for key in changes:
        require(
            may_change(key, before.get(key)),
            f"model.{key} cannot change in a trained model. What can: its window, rotary_base, yarn_factor, score_cap, "
            "attention_sinks, attention, mixer, short_convolution, gated_output and feedforward_layer.",
        )
        for rule in RULES:
            if re.fullmatch(rule.keys, f"model.{key}") and rule.holds(Facts(config.flat, None)):
                raise InputError(f"model.{key} has no effect in a model with the settings of {name}.")
    origin = StoredModel(
        predictor.description, predictor.tokenizer, spec, old, predictor.network.state_dict, seed=predictor.seed
    )
    module = module_from_stored_model(origin, name, predictor.description, core=config.core).to(predictor.device)
    if config.has_code:
        check_plugins(module)
        check_changed_model(module)
    if untrained := module.start.untrained:
        logger.warning(
            f"{len(untrained):,} weights are new and untrained, such as {untrained[0]}. To fit them "
            "alone, train with these settings, --model.pretrained and --model.frozen_layers all."
        )
    changed = copy.copy(predictor)
    changed.network, changed.config = module.network, module.config
    return changed, {f"model.{key}": value for key, value in changes.items()}
