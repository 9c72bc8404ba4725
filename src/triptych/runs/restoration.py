"""Writing a run's model/ again from its checkpoint."""

import contextlib
import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from triptych.data.loader import PlannedData
from triptych.data.tokenizer import ORIGINAL_FILE, TOKENIZER_FILE
from triptych.data.trained_on import TRAINED_ON_FILE
from triptych.errors import InputError, require
from triptych.models.loading import load_predictor
from triptych.models.predictor import Predictor
from triptych.registry import code_in
from triptych.runs.checkpoints import read_checkpoint
from triptych.runs.config import Config
from triptych.storage.model_folder import CODE_FILES, CONFIG_FILE, WEIGHTS_FILE
from triptych.storage.run_folder import RunFolder
from triptych.training.module import TaskModule
from triptych.training.stored_module import require_same_base

logger = logging.getLogger(__name__)
MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE, ORIGINAL_FILE, TRAINED_ON_FILE, *CODE_FILES)


def model_files(folder: RunFolder) -> list[Path]:
    return [file for name in MODEL_FILES for depth in ("", "*/") for file in folder.model.glob(depth + name)]


def best_checkpoint(folder: RunFolder, *, verify: bool = False) -> dict[str, Any] | None:
    """Finds a checkpoint with the best weights. It reads them only if it is asked to `verify` them."""
    for path in (folder.best_checkpoint, folder.last_checkpoint):
        with contextlib.suppress(InputError):
            checkpoint = read_checkpoint(path, lazily=True, verify=verify)
            best = checkpoint["callbacks"]["Checkpoints"]["best"]
            if best and best["step"] == checkpoint["global_step"]:
                return checkpoint
    return None


def _evaluated_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    state = checkpoint["state_dict"]
    prefix = "average." if any(name.startswith("average.") for name in state) else "network."
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _module_of(checkpoint: dict[str, Any], config: Config, data: PlannedData) -> TaskModule[Any, Any]:
    module, weights = config.build_module(data), _evaluated_weights(checkpoint)
    if not module.strict_loading:  # The weights that the checkpoint lacks were trained with in its precision.
        require_same_base(module, checkpoint)
        module.to(next(iter(weights.values())).dtype).float()
    module.network.load_state_dict(weights, strict=module.strict_loading)
    return module


def _model_weights(checkpoint: dict[str, Any], config: Config, data: PlannedData) -> dict[str, torch.Tensor]:
    """Gives the weights as model/ holds them, with any adapters merged."""
    if not config.settings["model"].get("lora", {}).get("rank"):
        return _evaluated_weights(checkpoint)
    return _module_of(checkpoint, config, data).predictor().network.state_dict()


def restore_model(folder: RunFolder, config: Config, data: PlannedData, trainer: Trainer) -> None:
    """Writes model/ again from the best checkpoint, unless it opens and has that checkpoint's weights."""
    try:
        saved = saved_predictors(folder, data.members, "cpu", trust_code=bool(code_in(config.settings)))
    except InputError:
        saved = None
    checkpoint = best_checkpoint(folder)
    if saved is not None and (checkpoint is None or _has_weights(saved, _model_weights(checkpoint, config, data))):
        return
    if (checkpoint := best_checkpoint(folder, verify=True)) is None:
        # A run that has not been validated yet has no model.
        had_model = (
            folder.results.exists()
            or (read_checkpoint(folder.last_checkpoint, lazily=True, verify=False)["callbacks"]["Checkpoints"]["best"])
        )
        require(
            saved is not None or not had_model,
            f"{folder.model} is damaged or missing, and no whole checkpoint has its weights: put back a copy, or "
            f"train again with --config {folder.config}.",
        )
        return
    module = _module_of(checkpoint, config, data)
    module.scoring.begin(module.to(trainer.strategy.root_device).predictors(copied=True), quick=True)
    if checkpoint["callbacks"]["Checkpoints"]["best"]["metrics"]:
        # The validation that calibrated the best model is repeated, since an old checkpoint lacks its temperature.
        batches, limit = data.validation_batches(), trainer.limit_val_batches
        for batch in itertools.islice(batches, limit if isinstance(limit, int) else int(limit * len(batches))):
            module.scoring.record(batch)
        module.scoring.finish(None, calibrate=True)
    # The old files may be the user's own edits, so they are kept.
    places = (folder.path / "checkpoints" / f"replaced-model-{number}" for number in itertools.count(1))
    kept, old = next(place for place in places if not place.exists()), model_files(folder)
    for file in old:
        (target := kept / file.relative_to(folder.model)).parent.mkdir(parents=True, exist_ok=True)
        file.rename(target)
    for task, scorer in module.scoring.scorers.items():
        scorer.predictor.save(folder.model / task)
    logger.warning(
        f"{folder.model} was damaged or missing, and is restored from the checkpoint of step "
        f"{checkpoint['global_step']}." + f" Its old files are in {kept}." * bool(old)
    )


def saved_predictors(
    folder: RunFolder, tasks: Iterable[str], device: str | torch.device, *, trust_code: bool
) -> dict[str, Predictor]:
    return {task: load_predictor(folder.model / task, device, trust_code=trust_code) for task in tasks}


def _has_weights(predictors: dict[str, Predictor], weights: dict[str, torch.Tensor]) -> bool:
    return all(
        name in weights and torch.equal(value, weights[name].to(value.dtype))
        for task, predictor in predictors.items()
        for name, value in predictor.network.state_dict(prefix=task and f"{task}.").items()
    )
