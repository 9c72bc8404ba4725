"""Fits the new layers, chooses those that stay, and trains the whole: each in a run that learns from the original."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from triptych._support import atomic
from triptych._support.places import PRESETS
from triptych._support.plugins import Plugin
from triptych.core import CoreConfig
from triptych.data.options import labeller_of
from triptych.errors import require
from triptych.evaluation.scorer import Model
from triptych.models.loading import load_predictor, open_model
from triptych.runs.config import Config, parse_config
from triptych.runs.keys import keys_of
from triptych.runs.run import Run
from triptych.storage.config_files import read_layer
from triptych.storage.model_folder import StoredModel, write_model
from triptych.storage.run_folder import RunFolder
from triptych.studies.conversion.request import (
    FITTING_FILE,
    checked_run,
    digest_and_rate,
    reading_of,
    require_free_keys,
    require_new_layers,
    require_same_conversion,
)
from triptych.studies.conversion.scores import compared, damage_of, for_data, validation_examples
from triptych.training.module import module_from_stored_model

logger = logging.getLogger(__name__)

REPORT_FILE = "conversion.json"


def convert(
    model: str, flags: Sequence[str], folder: Path, *, keep: int | None, layer_steps: int, layer_lr: float, trust: bool
) -> dict[str, Any]:
    """Fits the new layers in `folder`/layers, trains the whole in `folder`, and returns the report's content."""
    require(layer_steps > 0 and layer_lr > 0, "--layer_steps and --layer_lr must be above 0.")
    require_free_keys(keys_of([], flags)[0])
    origin = open_model(model, trust_code=trust)
    preset = PRESETS / f"convert-{origin.spec.name.replace('_', '-')}.yaml"
    require(preset.is_file(), f"convert takes language models and classifiers, and {model} is for {origin.spec.name}.")
    digest, rate = digest_and_rate(origin)
    settings = [read_layer(preset, trust), {"model": {"optimizer": {"lr": rate}}}]

    def parsed(start: str | Path, *more: str, teacher: str = model) -> Config:
        own = [*flags, f"--model.pretrained={start}", f"--model.teacher={teacher}", *more]
        return parse_config(settings, own, trust_code=trust)

    is_encoder = hasattr(origin.description, "classes") and not origin.description.classes
    by_features, old = ["--model.teacher_target=features"] * is_encoder, origin.config.core
    settings.append({"data": reading_of(origin, model, parsed(model).data)})
    asked = parsed(model, *by_features, *["--model.probe_first=true"] * is_encoder)
    require_new_layers(model, old, asked, keep)
    request = {"MODEL's weights": digest, "--keep": keep or 0, "--layer_steps": layer_steps, "--layer_lr": layer_lr}
    require_same_conversion(folder, request)
    (planned := checked_run(asked)).announce()
    trust = trust or asked.has_code  # The folders below hold the user's own class.

    original = str((folder / "probe").absolute()) if is_encoder else model
    if is_encoder:
        logger.info(f"{model} has no head, so a linear probe on its features will score both models.")
        _early_stage(_probing(parsed(model, *_for_steps(1)), old), Path(original))
        origin = open_model(original, trust_code=trust)

    if _has_new_weights(planned):
        logger.info("Fitting each new layer to the original's.")
        fitting = ["--model.teacher_target=layers", "--model.frozen_layers=all", f"--model.optimizer.lr={layer_lr}"]
        _early_stage(parsed(original, *fitting, *_for_steps(layer_steps), teacher=original), folder / "layers")
    else:
        logger.info("The new layers have no weights to fit.")
        write_model(folder / "layers", _swapped(origin, original, planned))
    atomic.write_text(folder / FITTING_FILE, json.dumps(request, indent=2) + "\n")
    device = planned.trainer.strategy.root_device
    fitted = load_predictor(folder / "layers", device, trust_code=trust)
    teacher = for_data(origin, original, fitted)
    examples = validation_examples(planned.data, planned.trainer.limit_val_batches)
    damage = damage_of(teacher, fitted, examples)
    kept = sorted(damage, key=damage.__getitem__, reverse=True)[: keep or 0]
    mixers = [str(own.source) for own in _mixers(asked.core, old, kept)]

    logger.info("Training the whole model on the original's outputs.")
    if not (RunFolder(folder).config.is_file() and (folder / "start").is_dir()):  # A run keeps the start that it had.
        start = open_model(folder / "layers", trust_code=trust)
        write_model(folder / "start", _with_kept_layers(start, teacher, kept) if kept else start)
    whole = [f"--model.core.mixer={json.dumps(mixers)}", *by_features]
    (second := Run(parsed(folder / "start", *whole, teacher=original), folder)).check()
    second.execute()
    converted = load_predictor(folder, device, trust_code=trust)
    layers = [
        {"layer": layer, "mixer": mixer.rpartition(":")[2], "damage": damage.get(layer)}
        for layer, mixer in enumerate(mixers)
    ]
    report = {"original": model, "layers": layers, "damage_examples": len(examples)}
    report |= compared(teacher, converted, second) | labeller_of(second.config.data)
    atomic.write_text(folder / REPORT_FILE, json.dumps(report, indent=2) + "\n")
    return report


def _for_steps(steps: int) -> list[str]:
    """Gives the flags of a stage that takes so many steps, is validated at its end, and is not tested."""
    lengths = [f"--trainer.{name}={steps}" for name in ("max_steps", "val_check_interval")]
    return [*lengths, "--trainer.max_epochs=-1", "--trainer.max_time=null", "--trainer.limit_test_batches=0"]


def _probing(config: Config, core: CoreConfig) -> Config:
    """Turns a conversion's config into one that only fits a head, on the unchanged `core`."""
    changes: dict[str, Any] = {"core": core, "teacher": None, "frozen_layers": "all", "probe_first": True}
    return replace(config, model=replace(config.model, **changes))


def _early_stage(config: Config, folder: Path) -> None:
    """Trains a stage before the last. No flag could lengthen it, so it gives no advice on that."""
    (run := Run(config, folder)).check()
    run.execute(advises=False)


def _has_new_weights(run: Run) -> bool:
    names = (name for name, _ in run.module.network.named_parameters())
    return any(re.search(part, name) for name in names for part in run.module.start.new_parts)


def _swapped(origin: StoredModel, name: str, run: Run) -> StoredModel:
    """Gives the original the run's mixers and data, without any training."""
    description, core = run.module.description, run.config.core
    weights = module_from_stored_model(origin, name, description, core=core).network.state_dict
    changes: dict[str, Any] = {"config": replace(origin.config, core=core), "description": description}
    return replace(origin, read_weights=weights, is_published=False, **changes)


def _mixers(new: CoreConfig, old: CoreConfig, kept: list[int]) -> list[Plugin]:
    return [(own := (old if layer in kept else new).mixers)[layer % len(own)] for layer in range(new.layers)]


def _with_kept_layers(fitted: StoredModel, teacher: Model, kept: list[int]) -> StoredModel:
    """Puts the original's mixers back into these layers."""
    assert fitted.read_weights is not None
    mixers = _mixers(core := fitted.config.core, teacher.config.core, kept)
    core = replace(core, mixer=[str(own.source) for own in mixers], mixer_sha256=[own.sha256 for own in mixers])
    is_kept = re.compile(rf"\bblocks\.({'|'.join(map(str, kept))})\.self_attention\.sublayer\.").search
    weights = {name: weight for name, weight in fitted.read_weights().items() if not is_kept(name)}
    weights |= {name: weight for name, weight in teacher.network.state_dict().items() if is_kept(name)}
    return replace(fitted, config=replace(fitted.config, core=core), read_weights=lambda: weights)
