import time
from typing import Any

from lightning import Callback, Trainer

from triptych.training.wandb_logger import WandbLogger


class Monitor(Callback):
    """Sends a run's numbers to its loggers, each under the optimiser step that it belongs to."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps
        self.latest_loss: float | None = None
        self.units, self.seconds = 0, 0.0
        """Examples or tokens trained on, and the time that took, loading included and validation not."""
        self._step_loss: Any = 0.0
        self._logged = (0, 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"units": self.units, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logged = self.units, self.seconds = state["units"], state["seconds"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step, self._clock = trainer.global_step, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = time.perf_counter()
        self.units, self.seconds, self._clock = self.units + batch["units"], self.seconds + now - self._clock, now
        self._step_loss = self._step_loss + outputs["loss"]
        if trainer.global_step == self._step:
            return
        loss, self._step_loss, self._step = self._step_loss, 0.0, trainer.global_step
        if trainer.is_last_batch or self._step % self.every_steps == 0:
            self.latest_loss = float(trainer.strategy.reduce(loss))
            units, seconds = self.units - self._logged[0], self.seconds - self._logged[1]
            self._logged = self.units, self.seconds
            values = {
                "epoch": trainer.current_epoch,
                "train/loss": self.latest_loss,
                "train/learning_rate": trainer.optimizers[0].param_groups[0]["lr"],
                "train/gradient_norm": float(module.gradient_norm),
                f"train/{module.data.unit}_per_second": units / seconds,
            }
            self._log(trainer, values)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._log(trainer, {"epoch": trainer.current_epoch})
            self._log_evaluation(trainer, module, "validation")
        self._clock = time.perf_counter()

    def on_test_end(self, trainer: Trainer, module: Any) -> None:
        self._log_evaluation(trainer, module, "test")

    def _log_evaluation(self, trainer: Trainer, module: Any, split: str) -> None:
        self._log(trainer, module.evaluation.named(split))
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                for task, part in module.evaluation.by_task.items():
                    logger.log_evaluation(f"{split}/{task}".rstrip("/"), part, trainer.global_step)

    @staticmethod
    def _log(trainer: Trainer, values: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)
