"""Stopping training that has diverged."""

from typing import Any

import torch
from lightning import Callback, Trainer

from triptych.training.ranks import STEPS_BETWEEN_WAITS, AgreedError, all_reduce_max

_TOLERATED_STEPS = 3
"""A 16-bit run may overflow for a step or two, and its loss scaler recovers from that."""


class DivergedError(AgreedError):
    """The loss or the weights have become NaN or infinite."""


class Divergence(Callback):
    """Stops a run whose loss stays NaN, and lets no weights that are not finite be validated or saved."""

    def on_sanity_check_start(self, trainer: Trainer, module: Any) -> None:
        self.on_train_start(trainer, module)  # The weights that a run starts from may be saved as its best.

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # On the device, so that following the loss costs no wait for it.
        self._last_finite_step = torch.tensor(trainer.global_step, device=module.device)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._last_finite_step = torch.where(outputs["loss"].isfinite(), trainer.global_step, self._last_finite_step)
        if trainer.global_step % STEPS_BETWEEN_WAITS == 0:
            self._stop_if(trainer, trainer.global_step - int(self._last_finite_step) > _TOLERATED_STEPS)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._check_weights(trainer, module)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._check_weights(trainer, module)

    def _check_weights(self, trainer: Trainer, module: Any) -> None:
        shards = (getattr(weight, "to_local", weight.detach)() for weight in module.parameters())
        are_finite = bool(torch.stack([shard.isfinite().all() for shard in shards]).all())
        self._stop_if(trainer, not are_finite or trainer.global_step - int(self._last_finite_step) > _TOLERATED_STEPS)

    def _stop_if(self, trainer: Trainer, has_diverged: bool) -> None:
        stop, steps_ago = all_reduce_max(trainer, has_diverged, trainer.global_step - int(self._last_finite_step))
        if stop:
            wider = ", or with --trainer.precision 32-true" if "16" in str(trainer.precision) else ""
            raise DivergedError(
                f"Training diverged: the loss or the weights have been NaN or infinite since step "
                f"{trainer.global_step - max(0, steps_ago - 1)}. No checkpoint was overwritten. "
                f"Start a new run with a lower --model.optimizer.lr{wider}."
            )
