"""Speed that is for training steps alone. Validation and the test stay eager and in true fp32."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import nn


def compile_training(model: nn.Module, **options: Any) -> None:
    """Weight names stay the same. Decoding, with its cache, and attention's hooks never meet the compiled graph."""
    eager, compiled = model.forward, torch.compile(model.forward, **options)
    model.forward = lambda *inputs, **named: (compiled if model.training else eager)(*inputs, **named)  # type: ignore[method-assign]


class TensorFloat32(Callback):
    """Lets a CUDA GPU multiply fp32 matrices with ten bits of mantissa."""

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        torch.set_float32_matmul_precision(self._before)
