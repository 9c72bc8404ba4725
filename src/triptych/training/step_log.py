"""The numbers of an optimiser step: means over its batches and ranks, each weighed by its share of the loss."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from triptych._support.private_api import logging_interval
from triptych.core.auxiliary import Auxiliary, collect_auxiliary
from triptych.errors import InputError, require
from triptych.training.ranks import gather_lists

_RESERVED = {"loss", "learning_rate", "gradient_norm"}


class StepLog:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.scalars: dict[str, Tensor] = {}
        """The means of a recent step: its loss, and whatever layers have logged."""
        self.gradient_norm = torch.zeros(())
        self.reaches_loggers = True
        """False in `triptych train`, whose Monitor sends the same numbers to the loggers, with the throughput."""
        self.has_listeners = True
        """Whether a user's code may read each step's numbers from Lightning. Handing them over takes a millisecond."""
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, weighted: Tensor, weight: Tensor) -> None:
        self._sums[name] = self._sums.get(name, 0) + torch.stack([weighted.detach().float(), weight])

    def add_auxiliary(self, auxiliary: Auxiliary, weight: Tensor) -> Iterable[Tensor]:
        """Keeps what the layers have reported, and returns the losses among it."""
        losses: dict[str, Tensor] = {}
        for name, value in auxiliary.losses:
            losses[name] = losses.get(name, 0) + value
        scalars = {name for name, _ in auxiliary.scalars}
        if taken := (scalars & losses.keys()) | (_RESERVED & {*scalars, *losses}):
            raise InputError(f"The name {min(taken)!r} is taken: give add_loss or log_scalar another.")
        for name, scalar in [*losses.items(), *auxiliary.scalars]:
            self.add(name, weight * scalar, weight)
        return losses.values()

    def finish(self, step: int, learning_rate: float) -> None:
        module, trainer, sums, self._sums = self.module, self.module.trainer, self._sums, {}
        if trainer.world_size > 1:
            if step % logging_interval(trainer) and not trainer.is_last_batch and step < module.total_steps:
                return  # Exchanging the sums makes each rank wait for its device.
            mine, sums = [(name, pair.cpu()) for name, pair in sums.items()], {}
            for name, pair in gather_lists(trainer, mine):
                sums[name] = sums.get(name, 0) + pair
        self.scalars = {f"train/{name}": pair[0] / pair[1] for name, pair in sums.items()}
        self.scalars["train/learning_rate"] = torch.as_tensor(learning_rate, dtype=torch.float64)
        self.scalars["train/gradient_norm"] = self.gradient_norm
        if self.reaches_loggers or self.has_listeners:
            for name, value in self.scalars.items():
                module.log(name, value.float(), prog_bar=name == "train/loss", logger=self.reaches_loggers and None)


class OwnStepLosses(Callback):
    """Lets `add_loss` and `log_scalar` count in a `training_step` that the user has written."""

    def __init__(self) -> None:
        self._collecting, self._reported = ExitStack(), Auxiliary()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._reported = self._collecting.enter_context(collect_auxiliary())

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None:
        self._collecting.close()
        reported, self._reported = self._reported, Auxiliary()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        for value in module.step_log.add_auxiliary(reported, torch.ones((), device=module.device)):
            require(module.automatic_optimization, "add_loss cannot reach a loss under manual optimisation.")
            # Lightning has already divided and scaled the loss, and goes on with this very tensor.
            loss += (scaler.scale(value) if scaler else value) / trainer.accumulate_grad_batches

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._collecting.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._collecting.close()
