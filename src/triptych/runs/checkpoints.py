"""Saving, stopping and resuming: the one mechanism that every task shares."""

import logging
import math
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from triptych._support import atomic
from triptych._support.private_api import place_loop
from triptych.errors import InputError, Interrupted, require_range
from triptych.evaluation.scorer import Metric
from triptych.storage.checksums import require_whole_archive
from triptych.storage.run_folder import FORMAT, RunFolder, require_known_format
from triptych.training.ranks import StopRequest, all_reduce_max, may_synchronise, set_stop_handler

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Which weights are best, and when to save and stop."""

    monitor: str | None = None
    """The validation metric that picks the best weights. Default: the task's first."""
    patience: int | None = None
    """Stop after this many validations without a new best."""
    solved_at: float | None = None
    """Stop one validation after the monitored metric has reached this, such as an accuracy of 0.99."""
    plateau_steps: int | None = None
    """Stop once the validation loss has been flat for this many steps, and for the last third of the run."""
    plateau_gain: float = 0.02
    """The loss is flat if its lowest value has fallen by less than this."""
    every_minutes: float = 10
    """Save at least this often, besides after each epoch and validation."""

    def __post_init__(self) -> None:
        require_range(self, "checkpoint.", "patience", "plateau_steps", low=1)
        require_range(self, "checkpoint.", "solved_at", low=-1e9, high=1e9)
        require_range(self, "checkpoint.", "plateau_gain", low=1e-9)
        require_range(self, "checkpoint.", "every_minutes", low=0)

    @property
    def trains_until_done(self) -> bool:
        return self.solved_at is not None or self.plateau_steps is not None


class Checkpoints(Callback):
    """Keeps last.ckpt, best.ckpt and the best model, and stops early, on a signal or after `budget` seconds.

    last.ckpt is written just before a step begins, when all that precedes the step is complete, validation included.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: CheckpointConfig,
        monitor: Metric,
        stop: StopRequest,
        fingerprint: dict[str, str],
        *,
        budget: float | None = None,
        enabled: bool = True,
    ) -> None:
        self.folder, self.config, self.monitor, self.enabled = folder, config, monitor, enabled
        self.stop, self.budget, self.fingerprint = stop, budget, fingerprint
        self.best: dict[str, Any] | None = None
        """The step, epoch and validation metrics of the best weights."""
        self.stale_validations = 0
        self.earlier_seconds = 0.0
        self._position, self._batches_per_epoch = (0, 0), 1
        self._step = self._saved_step = self._validated_step = 0
        self._started_at = self._saved_at = time.monotonic()
        self.is_out_of_time = False
        self._stateless: list[torch.optim.Optimizer] = []

    @property
    def seconds(self) -> float:
        """Time spent in training, over all resumptions."""
        return self.earlier_seconds + time.monotonic() - self._started_at

    @property
    def epochs(self) -> float:
        return self._position[0] + self._position[1] / self._batches_per_epoch

    @property
    def has_stopped_early(self) -> bool:
        return self.config.patience is not None and self.stale_validations >= self.config.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "stale_validations": self.stale_validations, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.stale_validations = state["best"], state["stale_validations"]
        self.earlier_seconds, self._started_at = state["seconds"], time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["triptych"] = {
            "format": FORMAT,
            "epoch": self._position[0],
            "batch": self._position[1],
            "batches_per_epoch": self._batches_per_epoch,
            "processes": trainer.world_size,
            "fingerprint": self.fingerprint,
        }

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["triptych"]
        self._position, self._batches_per_epoch = (saved["epoch"], saved["batch"]), saved["batches_per_epoch"]
        self._step = self._saved_step = checkpoint["global_step"]
        place_loop(checkpoint, *self._position, self._batches_per_epoch)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self._stateless = [optimizer for optimizer in trainer.optimizers if not optimizer.state]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # To save or load an optimiser that has no state yet, FSDP2 makes it take an empty step, which Adam would count.
        if not trainer.global_step:
            for optimizer in self._stateless:
                optimizer.state.clear()
        self._started_at = self._saved_at = time.monotonic()
        self._batches_per_epoch = int(trainer.num_training_batches)
        set_stop_handler(self.stop)  # Lightning's own handler can hang DDP.
        if self.has_stopped_early or (self.best and self._runs_out_of_time(trainer)):
            trainer.should_stop = True

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        is_due = time.monotonic() - self._saved_at >= 60 * self.config.every_minutes
        signal_number, due = (
            all_reduce_max(trainer, self.stop.signal_number, is_due) if may_synchronise(trainer) else (0, 0)
        )
        if signal_number or due or batch_idx == 0 or self._validated_step > self._saved_step:
            self._save_last(trainer)
        if signal_number:
            raise Interrupted(signal_number, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step > self._step:
            self._step = trainer.global_step
            epochs, batches = divmod(batch_idx + 1, self._batches_per_epoch)
            self._position = trainer.current_epoch + epochs, batches
            trainer.should_stop |= may_synchronise(trainer) and self._runs_out_of_time(trainer)
        # Whatever ends the run, its final weights are validated.
        if trainer.should_stop or trainer.global_step >= module.total_steps:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking and not module.start.is_validated:
            return
        self._validated_step = trainer.global_step
        metrics = module.scoring.evaluation.metrics
        if self.best is None or self._rank(metrics) > self._rank(self.best["metrics"]):
            self._keep_as_best(trainer, module, metrics)
        else:
            self.stale_validations += 1
        if self.has_stopped_early:
            name, count = self.monitor.name, self.config.patience
            logger.info(f"Stopping early: validation/{name} has not improved in {count} validations.")
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.best is None or not self.best["metrics"]:  # Validation is off.
            module.scoring.begin(quick=True)
            self._keep_as_best(trainer, module, {})
        self._save_last(trainer)
        if signal_number := all_reduce_max(trainer, self.stop.signal_number)[0]:
            raise Interrupted(signal_number, trainer.global_step)

    def on_test_start(self, trainer: Trainer, module: Any) -> None:
        # All is saved by now, and Lightning's own handler would let the signal go unheeded.
        def interrupt(number: int, _frame: Any) -> None:
            raise Interrupted(number, trainer.global_step)

        # One of several ranks may be waiting for the others, where no Python handler would run.
        if set_stop_handler(interrupt if trainer.world_size == 1 else signal.SIG_DFL) and trainer.world_size > 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _runs_out_of_time(self, trainer: Trainer) -> bool:
        if self.budget and not self.is_out_of_time and all_reduce_max(trainer, self.seconds >= self.budget)[0]:
            self.is_out_of_time = True
            logger.info(f"The time budget has run out at step {trainer.global_step}.")
        return self.is_out_of_time

    def _rank(self, metrics: dict[str, float]) -> tuple[float, float]:
        """Gives a key by which higher is better. The loss breaks ties, which a small split has many of."""
        score = metrics[self.monitor.name] * (1 if self.monitor.higher_is_better else -1)
        return -math.inf if math.isnan(score) else score, -metrics.get("loss", 0)

    def _keep_as_best(self, trainer: Trainer, module: Any, metrics: dict[str, float]) -> None:
        self.best = {"step": trainer.global_step, "epoch": trainer.current_epoch, "metrics": metrics}
        self.stale_validations = 0
        if self.enabled:
            trainer.save_checkpoint(self.folder.best_checkpoint, weights_only=False)
        if trainer.is_global_zero:
            self.folder.results.unlink(missing_ok=True)  # A run that is trained further has none until it ends again.
            save_model(module, self.folder)

    def _save_last(self, trainer: Trainer) -> None:
        if self.enabled and trainer.global_step > self._saved_step:
            for run_logger in trainer.loggers:
                run_logger.save()  # This comes first, so that metrics.csv never lacks a step that the checkpoint has.
            trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()


def save_model(module: Any, folder: RunFolder) -> None:
    """Writes model/ from the weights that the module has last scored."""
    for part in module.parts:
        part.scoring.scorer.predictor.save(folder.model / part.part_name)


def read_checkpoint(path: Path, *, lazily: bool = False, verify: bool = True) -> dict[str, Any]:
    """Loads only tensors and plain values. `lazily` leaves the tensors on disk, and `verify` checks their CRCs."""
    try:
        if verify:
            require_whole_archive(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
        version = checkpoint.get("triptych", {}).get("format")
    # A damaged archive fails in many ways.
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values. "
            "To continue from the best epoch, copy best.ckpt over last.ckpt."
        ) from error
    require_known_format(version, path)
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint only with a whole one, and never swallows a failure to write."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch's zip writer hides a full disk behind its own failure to finish the archive.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))
