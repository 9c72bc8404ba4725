"""`triptych convert` gives a trained model other mixers, in two runs that learn from the original."""

import copy
import json
import logging
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from triptych._support import atomic
from triptych._support.places import PRESETS
from triptych._support.plugins import Plugin
from triptych.core import CoreConfig
from triptych.data.description import Preprocessing
from triptych.data.options import having_role, labeller_of
from triptych.data.reader import Example
from triptych.errors import require
from triptych.evaluation.scorer import LOSS, Model, Scorer
from triptych.models.loading import load_predictor, open_model
from triptych.runs.config import Config, parse_config
from triptych.runs.evaluation import build_records, paired_differences
from triptych.runs.keys import keys_of
from triptych.runs.own_data import OwnData
from triptych.runs.run import Run
from triptych.storage.config_files import read_layer
from triptych.storage.model_folder import StoredModel, write_model
from triptych.storage.run_folder import RunFolder
from triptych.studies.cost import state_after
from triptych.training.fine_tuning import new_parts
from triptych.training.lora import digest_of
from triptych.training.module import module_from_stored_model
from triptych.training.run_length import limited_batches

logger = logging.getLogger(__name__)

REPORT_FILE = "conversion.json"
_FITTING_FILE = "fitting.json"
_RELATIVE_RATE = 6e-4
_OWN_KEYS = ("model.pretrained", "model.teacher", "model.teacher_target", "model.probe_first", "task", "size")


def convert(
    model: str, flags: Sequence[str], folder: Path, *, keep: int | None, layer_steps: int, layer_lr: float, trust: bool
) -> dict[str, Any]:
    """Fits the new layers in `folder`/layers, trains the whole in `folder`, and returns the report's content."""
    require(layer_steps > 0 and layer_lr > 0, "--layer_steps and --layer_lr must be above 0.")
    _require_free_keys(given := keys_of([], flags)[0])
    origin = open_model(model, trust_code=trust)
    preset = PRESETS / f"convert-{origin.spec.name.replace('_', '-')}.yaml"
    require(preset.is_file(), f"convert takes language models and classifiers, and {model} is for {origin.spec.name}.")
    reading = _reading_of(origin, model, has_own_labels="data.labelled_by" not in given)
    digest, rate = _digest_and_rate(origin)
    settings = [read_layer(preset, trust), {"data": reading, "model": {"optimizer": {"lr": rate}}}]

    def parsed(start: str | Path, *more: str, teacher: str = model) -> Config:
        own = [*flags, f"--model.pretrained={start}", f"--model.teacher={teacher}", *more]
        return parse_config(settings, own, trust_code=trust)

    is_encoder = hasattr(origin.description, "classes") and not origin.description.classes
    asked, old = parsed(model, *["--model.teacher_target=layers"] * is_encoder), origin.config.core
    _require_new_layers(model, old, asked.core, keep)
    request = {"MODEL's weights": digest, "--keep": keep or 0, "--layer_steps": layer_steps, "--layer_lr": layer_lr}
    _require_same_conversion(folder, request)
    _require_runnable(asked)
    trust = trust or asked.has_code  # The folders below hold the user's own class.

    original = str((folder / "probe").absolute()) if is_encoder else model
    if is_encoder:
        logger.info(f"{model} has no head, so a linear probe on its features will score both models.")
        _early_stage(_probing(parsed(model, *_for_steps(1)), old), Path(original), announces=False)
        origin = open_model(original, trust_code=trust)

    logger.info("Fitting each new layer to the original's.")
    fitting = ["--model.teacher_target=layers", "--model.frozen_layers=all", f"--model.optimizer.lr={layer_lr}"]
    first = _early_stage(parsed(original, *fitting, *_for_steps(layer_steps), teacher=original), folder / "layers")
    atomic.write_text(folder / _FITTING_FILE, json.dumps(request, indent=2) + "\n")
    device = first.trainer.strategy.root_device
    fitted = load_predictor(folder / "layers", device, trust_code=trust)
    teacher = _for_data(origin, original, fitted)
    examples = _validation_examples(first.data, first.trainer.limit_val_batches)
    damage = _damage(teacher, fitted, examples)
    kept = sorted(damage, key=damage.__getitem__, reverse=True)[: keep or 0]
    mixers = [str(own.source) for own in _mixers(asked.core, old, kept)]

    logger.info("Training the whole model on the original's outputs.")
    if not (RunFolder(folder).config.is_file() and (folder / "start").is_dir()):  # A run keeps the start that it had.
        start = open_model(folder / "layers", trust_code=trust)
        write_model(folder / "start", _with_kept_layers(start, teacher, kept) if kept else start)
    whole = [f"--model.core.mixer={json.dumps(mixers)}", *["--model.teacher_target=features"] * is_encoder]
    (second := Run(parsed(folder / "start", *whole, teacher=original), folder)).check()
    second.announce()
    second.execute()
    converted = load_predictor(folder, device, trust_code=trust)
    layers = [
        {"layer": layer, "mixer": mixer.rpartition(":")[2], "damage": damage.get(layer)}
        for layer, mixer in enumerate(mixers)
    ]
    report = {"original": model, "layers": layers, "damage_examples": len(examples)}
    report |= _compared(teacher, converted, second) | labeller_of(second.config.data)
    atomic.write_text(folder / REPORT_FILE, json.dumps(report, indent=2) + "\n")
    return report


def _digest_and_rate(origin: StoredModel) -> tuple[str, float]:
    """The rate follows the weights' size, which Adam's steps ignore. SmolLM2's is 12 times DINOv2's."""
    assert origin.read_weights is not None
    weights = origin.read_weights()
    sizes = [weight.float().std().item() for name, weight in weights.items() if "blocks." in name and weight.ndim == 2]
    return digest_of(weights), float(f"{_RELATIVE_RATE * np.nanmedian(sizes):.1e}")


def _require_free_keys(keys: Iterable[str]) -> None:
    for key in keys:
        require(key not in _OWN_KEYS, f"--{key} is convert's own to set: leave it out.")
        require(key != "config" and not key.startswith("model.lora"), f"convert takes no --{key}: leave it out.")


def _require_new_layers(model: str, old: CoreConfig, core: CoreConfig, keep: int | None) -> None:
    new = sum(_is_new(old, core, layer) for layer in range(old.layers))
    require(new, f"{model} has these mixers already: set --model.core.mixer.")
    require(keep is None or 0 <= keep < new, f"--keep must be from 0 to {new - 1}, since {new} of the layers change.")
    require(keep is None or len(core.mixers) == 1, "--keep chooses the layers: give one --model.core.mixer.")


def _require_runnable(config: Config) -> None:
    """Finds what would stop a later stage, before the first one spends its minutes."""
    (run := Run(config)).check()
    require(run.trainer.world_size == 1, "convert runs on one device: set --trainer.devices 1.")
    require(run.data.has_validation, "convert needs a validation split: set --data.min_validation 0.")
    require(run.trainer.limit_test_batches, "convert compares on the test split: drop trainer.limit_test_batches.")


def _for_steps(steps: int) -> list[str]:
    """Gives the flags of a stage that takes so many steps, is validated at its end, and is not tested."""
    lengths = [f"--trainer.{name}={steps}" for name in ("max_steps", "val_check_interval")]
    return [*lengths, "--trainer.max_epochs=-1", "--trainer.max_time=null", "--trainer.limit_test_batches=0"]


def _probing(config: Config, core: CoreConfig) -> Config:
    """Turns a conversion's config into one that only fits a head, on the unchanged `core`."""
    changes: dict[str, Any] = {"core": core, "teacher": None, "frozen_layers": "all", "probe_first": True}
    return replace(config, model=replace(config.model, **changes))


def _reading_of(origin: StoredModel, model: str, *, has_own_labels: bool) -> dict[str, Any]:
    """Gives the settings by which a run read and drew its examples, so that the original is scored on its own task."""
    options = origin.spec.options_type
    stored = OwnData(RunFolder(Path(model)), origin.spec, Preprocessing(origin.description, origin.tokenizer)).settings
    names = having_role(options, "column", "kept") | {"regression", "split_seed"}
    if not has_own_labels:
        names -= having_role(options, "label")
    return {name: value for name, value in stored.items() if name in names and value != getattr(options, name, None)}


def _require_same_conversion(folder: Path, request: dict[str, Any]) -> None:
    """Each stage guards its own settings. This guards what joins them, before anything is written."""
    if not (file := folder / _FITTING_FILE).is_file():
        require(not RunFolder(folder).config.is_file(), f"{folder} holds another run: choose another --run_dir.")
        return
    earlier = json.loads(file.read_bytes())
    changed = ", ".join(name for name, value in request.items() if earlier.get(name) != value)
    require(not changed, f"{folder} holds a conversion that differs in {changed}: choose another --run_dir.")


def _early_stage(config: Config, folder: Path, *, announces: bool = True) -> Run:
    """Trains a stage before the last. No flag could lengthen it, so it gives no advice on that."""
    (run := Run(config, folder)).check()
    if announces:
        run.announce()
    run.execute(advises=False)
    return run


def _mixers(new: CoreConfig, old: CoreConfig, kept: list[int]) -> list[Plugin]:
    return [(own := (old if layer in kept else new).mixers)[layer % len(own)] for layer in range(new.layers)]


def _for_data(origin: StoredModel, name: str, like: Model) -> Model:
    """Gives the original the data's length and order of classes, so that both models are scored alike."""
    module = module_from_stored_model(origin, name, like.description).to(like.device)
    teacher = copy.copy(like)
    teacher.network, teacher.config, teacher.temperature = module.network, module.config, origin.temperature
    return teacher


def _scorer_of(model: Model) -> Scorer[Any, Any]:
    """Documents are read apart, since a mixer that forgets the unrelated ones before them would beat the original."""
    kind = model.spec.scorer_for(model.description)
    options: dict[str, Any] = {name: True for name in kind.options if name == "separate_documents"}
    return kind(model, **options)


def _validation_examples(data: Any, limit: float) -> list[Example]:
    """Takes at least `limit` batches' worth of examples, from all over the validation split."""
    shards = data.evaluation_shards("validation", 0, 1)
    used = max(1, limited_batches(len(shards), limit))
    rows = np.sort(np.concatenate([shard.rows for shard in shards]))
    return data.evaluation_examples(rows[:: len(shards) // used])


def _damage(teacher: Model, fitted: Model, examples: list[Example]) -> dict[int, float]:
    """Measures by how much the loss rises when one fitted layer alone takes its place in the original."""

    def loss() -> float:
        scorer = _scorer_of(teacher)
        return scorer.score(build_records(scorer, examples))[LOSS.name]

    before, damage, cores = loss(), {}, (teacher.config.core, fitted.config.core)
    for name, block in list(teacher.network.named_modules()):
        if (found := re.fullmatch(r".*\bblocks\.(\d+)", name)) and _is_new(*cores, layer := int(found[1])):
            own, block.self_attention = block.self_attention, fitted.network.get_submodule(name).self_attention
            damage[layer] = loss() - before
            block.self_attention = own
    return damage


def _is_new(old: CoreConfig, new: CoreConfig, layer: int) -> bool:
    name = f"blocks.{layer}.self_attention.sublayer."
    return any(re.search(part, name) for part in new_parts(old, new))


def _with_kept_layers(fitted: StoredModel, teacher: Model, kept: list[int]) -> StoredModel:
    """Puts the original's mixers back into these layers."""
    assert fitted.read_weights is not None
    mixers = _mixers(core := fitted.config.core, teacher.config.core, kept)
    core = replace(core, mixer=[str(own.source) for own in mixers], mixer_sha256=[own.sha256 for own in mixers])
    is_kept = re.compile(rf"\bblocks\.({'|'.join(map(str, kept))})\.self_attention\.sublayer\.").search
    weights = {name: weight for name, weight in fitted.read_weights().items() if not is_kept(name)}
    weights |= {name: weight for name, weight in teacher.network.state_dict().items() if is_kept(name)}
    return replace(fitted, config=replace(fitted.config, core=core), read_weights=lambda: weights)


def _compared(teacher: Model, converted: Model, run: Run) -> dict[str, Any]:
    """Scores both models on the examples of the run's own test, and times that."""
    shards = run.data.evaluation_shards("test", 0, 1)
    shards = shards[: limited_batches(len(shards), run.trainer.limit_test_batches)]
    examples = [example for shard in shards for example in run.data.examples_of(shard)]
    names = [example.group for example in examples]
    groups = np.unique(names, return_inverse=True)[1] if all(names) else None
    sides, facts = [], {}
    for side, model in {"converted": converted, "original": teacher}.items():
        scorer = _scorer_of(model)
        build_records(scorer, examples[:2])  # This compiles the kernels.
        started = time.perf_counter()
        sides.append((scorer, records := build_records(scorer, examples)))
        facts[side] = {"metrics": scorer.score(records), "seconds": round(time.perf_counter() - started, 3)}
        facts[side]["parameters"] = sum(weight.numel() for weight in model.network.parameters())
        if run.module.causal_key:
            facts[side]["state_bytes"] = state_after(model.config.core, model.description.max_length)
    differences = paired_differences(sides[0], sides[1], groups)
    return {"examples": len(examples), "models": facts, "differences": differences}
