"""Writing a run's model/ again from its checkpoint."""

import contextlib
import itertools
import logging
from typing import Any

import torch
from lightning import Trainer

from triptych.data.loader import PlannedData
from triptych.errors import InputError, require
from triptych.models.loading import load_predictor
from triptych.runs.checkpoints import read_checkpoint, save_model
from triptych.runs.config import Config
from triptych.storage.model_folder import model_files
from triptych.storage.run_folder import RunFolder
from triptych.training.module import TaskModule
from triptych.training.stored_module import require_same_base

logger = logging.getLogger(__name__)


def restore_model(folder: RunFolder, config: Config, data: PlannedData, trainer: Trainer) -> None:
    """Writes model/ again from the best checkpoint, unless it opens and has that checkpoint's weights."""
    module, checkpoint = config.build_module(data), _best_checkpoint(folder, verify=False)
    if checkpoint:
        _load_weights(module, checkpoint)
    if _is_saved(module, folder, config, compares=checkpoint is not None):
        return
    if not (checkpoint := _best_checkpoint(folder, verify=True)):
        # A run that has not been validated yet has no model.
        had_model = folder.results.exists() or _best(read_checkpoint(folder.last_checkpoint, lazily=True, verify=False))
        require(
            not had_model or _is_saved(module, folder, config, compares=False),
            f"{folder.model} is damaged or missing, and no whole checkpoint has its weights: put back a copy, or "
            f"train again with --config {folder.config}.",
        )
        return
    _load_weights(module, checkpoint)
    module.to(trainer.strategy.root_device).scoring.begin(quick=True, copied=True)
    if _best(checkpoint)["metrics"]:  # The validation that calibrated the model is repeated.
        batches, limit = data.validation_batches(), trainer.limit_val_batches
        for batch in itertools.islice(batches, limit if isinstance(limit, int) else int(limit * len(batches))):
            module.scoring.record(batch)
        module.scoring.finish("validation")
    kept = folder.set_aside(model_files(folder.model))
    save_model(module, folder)
    logger.warning(
        f"{folder.model} was damaged or missing, and is restored from the checkpoint of step "
        f"{checkpoint['global_step']}." + f" Its old files are in {kept}." * bool(kept)
    )


def _best(checkpoint: dict[str, Any]) -> Any:
    return checkpoint["callbacks"]["Checkpoints"]["best"]


def _best_checkpoint(folder: RunFolder, *, verify: bool) -> dict[str, Any] | None:
    for path in (folder.best_checkpoint, folder.last_checkpoint):
        with contextlib.suppress(InputError):
            checkpoint = read_checkpoint(path, lazily=True, verify=verify)
            if _best(checkpoint) and _best(checkpoint)["step"] == checkpoint["global_step"]:
                return checkpoint
    return None


def _load_weights(module: TaskModule[Any, Any], checkpoint: dict[str, Any]) -> None:
    """Gives the module's network the weights that were scored, which are the moving average if there is one."""
    state = checkpoint["state_dict"]
    prefix = "average." if any(name.startswith("average.") for name in state) else "network."
    weights = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    if not module.strict_loading:  # The weights that the checkpoint lacks were trained with in its precision.
        require_same_base(module, checkpoint)
        module.to(next(iter(weights.values())).dtype).float()
    module.network.load_state_dict(weights, strict=module.strict_loading)


def _is_saved(module: TaskModule[Any, Any], folder: RunFolder, config: Config, *, compares: bool) -> bool:
    """Tells whether model/ opens and, if it `compares`, has the module's weights."""
    networks = module.evaluated_network()
    for part in module.parts:
        try:
            saved = load_predictor(
                folder.model / part.part_name, "cpu", trust_code=config.has_code
            ).network.state_dict()
        except InputError:
            return False
        own = networks.get_submodule(part.part_name).state_dict()
        if compares and not all(name in own and torch.equal(value, own[name]) for name, value in saved.items()):
            return False
    return True
