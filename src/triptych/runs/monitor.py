"""The one way by which a run's numbers reach its loggers."""

import copy
import logging
import time
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from lightning import Callback, Trainer

from triptych._support.hardware import tf32
from triptych.data.loader import PlannedData
from triptych.runs.loggers import RunLogger
from triptych.runs.trainer import dtype_of
from triptych.training.module import TaskModule
from triptych.training.operations import matrix_rate

logger = logging.getLogger(__name__)


class Work(NamedTuple):
    operations_per_unit: float
    matrix_rate: float
    """The operations a second that all of the run's devices reach in large matrix products."""


def measure_work(trainer: Trainer, module: TaskModule[Any, Any], data: PlannedData) -> Work | None:
    """Counts on a copy of the module, so that training finds its weights, buffers and attributes untouched.

    Every rank must call this, since a user's loss may exchange values with the others.
    """
    device = trainer.strategy.root_device
    shared = [module.spec, *(own for part in module.parts for own in (part.spec, getattr(part, "tokenizer", None)))]
    try:
        stand_in = copy.deepcopy(module, {id(own): own for own in shared})
        with warnings.catch_warnings(action="ignore"):  # Training gives the same ones, and the copy has no Trainer.
            operations = stand_in.to(device).train().operations_per_unit(data)
        with tf32(module.config.tf32) if device.type == "cuda" else nullcontext():
            return Work(operations, trainer.world_size * matrix_rate(device, dtype_of(trainer)))
    # A user's network may refuse a single example, and a sharded one may not fit on one device.
    except Exception as error:
        logger.info(f"The operations of this run are not counted ({' '.join(str(error).split())[:200]}).")
        return None


def log_values(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Sends numbers to every logger at once. `self.log` would round them to fp32, and skip an epoch's last step."""
    for run_logger in trainer.loggers:
        run_logger.log_metrics(dict(values), step=trainer.global_step)


class Monitor(Callback):
    """Logs a step's means, each evaluation, and how much the run has trained on."""

    def __init__(self, every_steps: int, unit: str, work: Work | None) -> None:
        self.every_steps, self.unit, self.work = every_steps, unit, work
        self.latest_loss: float | None = None
        self.units, self.seconds = 0, 0.0
        """Examples or tokens that all ranks have trained on, and the time that took, with loading and no validation."""
        self._logged = (0, 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"units": self.units, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logged = self.units, self.seconds = state["units"], state["seconds"]

    def throughput(self, module: Any, since: tuple[int, float] = (0, 0.0)) -> dict[str, float]:
        """Gives the totals so far, and the rates `since` an earlier count of units and seconds."""
        rate = (self.units - since[0]) / (self.seconds - since[1])
        values = {f"{self.unit}_per_second": rate, self.unit: self.units}
        if self.work:
            values["operations"] = round(self.units * self.work.operations_per_unit)
            if not module.start.knows_features:  # Then the steps skip most of those operations.
                values["matrix_rate_share"] = rate * self.work.operations_per_unit / self.work.matrix_rate
        return values

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step, self._clock = trainer.global_step, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = time.perf_counter()
        self.units, self.seconds, self._clock = self.units + batch["units"], self.seconds + now - self._clock, now
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if trainer.is_last_batch or self._step == trainer.max_steps or self._step % self.every_steps == 0:
            scalars = {name: float(value) for name, value in module.step_log.scalars.items()}
            self.latest_loss = scalars.get("train/loss")
            scalars |= {f"train/{name}": value for name, value in self.throughput(module, self._logged).items()}
            self._logged = self.units, self.seconds
            log_values(trainer, {"epoch": trainer.current_epoch, **scalars})

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            log_values(trainer, {"epoch": trainer.current_epoch})
            self._log_evaluation(trainer, module, "validation")
        self._clock = time.perf_counter()

    def on_test_end(self, trainer: Trainer, module: Any) -> None:
        self._log_evaluation(trainer, module, "test")

    def _log_evaluation(self, trainer: Trainer, module: Any, split: str) -> None:
        log_values(trainer, module.scoring.evaluation.named(split))
        for run_logger in trainer.loggers:
            if isinstance(run_logger, RunLogger):
                for part in module.parts:
                    section = f"{split}/{part.part_name}".rstrip("/")
                    run_logger.log_evaluation(section, part.scoring.evaluation, trainer.global_step)
