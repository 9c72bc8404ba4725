"""Trains a run until its task is solved or it has stopped improving, and tells which of those has ended it."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning import Callback, Trainer

from triptych.evaluation.scorer import LOSS, Metric
from triptych.runs.checkpoints import CheckpointConfig

logger = logging.getLogger(__name__)

SOLVED, PLATEAU, CAP = "solved", "plateau", "cap"
_RECENT_SHARE = 1 / 3
"""Progress slows as a run goes on, so a plateau must also last for this share of the steps so far."""


def is_plateau(losses: Sequence[tuple[int, float]], steps: int, gain: float) -> bool:
    """Tells whether the lowest loss has fallen by less than `gain` of late, given each validation's step and loss."""
    now = losses[-1][0]
    earlier = [loss for step, loss in losses if step <= now - max(steps, _RECENT_SHARE * now)]
    return bool(earlier) and min(earlier) - min(loss for _, loss in losses) < gain


class Ending(Callback):
    """Stops the run at a validation. Every rank has the scores of the whole split, so all stop together."""

    def __init__(self, config: CheckpointConfig, monitor: Metric) -> None:
        self.config, self.monitor = config, monitor
        self.reached: str | None = None
        """Is SOLVED or PLATEAU once the run has got there."""
        self._is_done = False
        self._losses: list[tuple[int, float]] = []

    def state_dict(self) -> dict[str, Any]:
        state = {"reached": self.reached, "is_done": self._is_done, "losses": self._losses}
        return state if self.config.trains_until_done else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reached, self._is_done, self._losses = state["reached"], state["is_done"], state["losses"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= self._is_done

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        config, metrics = self.config, module.scoring.evaluation.metrics
        if self.reached == SOLVED:
            self._stop(trainer, f"validation/{self.monitor.name} has reached {config.solved_at:g}")
        elif config.solved_at is not None and self._solves(metrics[self.monitor.name], config.solved_at):
            # It goes on for one more validation, since a rule that has just been found may still fail on longer inputs.
            self.reached = SOLVED
        elif config.plateau_steps and not self.reached:
            self._losses.append((trainer.global_step, metrics[LOSS.name]))
            if is_plateau(self._losses, config.plateau_steps, config.plateau_gain):
                self.reached = PLATEAU
                self._stop(trainer, f"validation/{LOSS.name} has stopped falling")

    def _solves(self, score: float, target: float) -> bool:
        return score >= target if self.monitor.higher_is_better else score <= target

    def _stop(self, trainer: Trainer, reason: str) -> None:
        logger.info(f"Stopping at step {trainer.global_step}: {reason}.")
        self._is_done = trainer.should_stop = True
