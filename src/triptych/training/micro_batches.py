"""Taking a large batch in parts on a CPU. That takes about as long, and memory stops growing with the batch."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from triptych.core import Mixer
from triptych.core.auxiliary import collect_auxiliary
from triptych.data.loader import Batch


class MicroBatches:
    tokens_for_a_thread = 1024
    """With fewer tokens in a micro-batch, matrix products lose speed."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.has_gradients = False
        """Whether the batch's earlier parts have been through their backward pass."""
        self._may_split: bool | None = None

    def total(self, loss_of: Callable[[Batch], Tensor], batch: Batch, batch_idx: int) -> Tensor:
        """Sums the loss over the batch's parts. All but the last, which is Lightning's, are backpropagated here."""
        trainer, (*earlier, last) = self.module.trainer, self.parts(batch)
        self.has_gradients = bool(earlier)
        if earlier and batch_idx % trainer.accumulate_grad_batches == 0:
            trainer.optimizers[0].zero_grad()
        done: Tensor | float = 0.0
        for part in earlier:
            loss = loss_of(part)
            with torch.autocast("cpu", enabled=False), collect_auxiliary():  # What is recomputed does not count again.
                loss.backward()
            done = done + loss.detach()
        return done + loss_of(last)

    def parts(self, batch: Batch) -> list[Batch]:
        module, strategy = self.module, self.module.trainer.strategy
        # A GPU wants the whole batch, and ranks that exchange gradients expect one backward pass.
        if not isinstance(strategy, SingleDeviceStrategy) or strategy.root_device.type != "cpu":
            return [batch]
        parts = split_batch(
            batch, 0 if module.start.knows_features else module.tokens_in(batch), module.config.core.width
        )
        if len(parts) > 1 and self._may_split is None:
            chosen = module.config.split_batches
            self._may_split = self._is_sum_over_examples(parts[0]) if chosen is None else chosen
        return parts if self._may_split else [batch]

    def _is_sum_over_examples(self, batch: Batch) -> bool:
        """That is known only of Triptych's own code, and of mixers and their steps, whose checks cover it."""
        module, layers = self.module, set(self.module.modules())
        steps = {part for layer in layers if isinstance(layer, Mixer) for part in layer.modules()}
        steps = {part for part in steps if not type(part).__module__.startswith("triptych.")}
        is_own = all(type(part).__module__.startswith(("triptych.", "torch.nn.")) for part in layers - steps)
        has_statistics = any(hasattr(part, "running_mean") for part in layers)
        if not is_own or has_statistics or module.loss_function is not None or any([*s.buffers()] for s in steps):
            return False
        with torch.random.fork_rng(devices=[]), collect_auxiliary() as auxiliary:
            module.batch_loss(batch)
        return not auxiliary.losses


def split_batch(batch: Batch, tokens: int, width: int) -> list[Batch]:
    tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
    # A narrow model does less work for each token, so it needs more of them to pay for its calls.
    fewest = MicroBatches.tokens_for_a_thread * min(max(512 // width, 1), 4) * max(2, torch.get_num_threads())
    count = max(1, min(*map(len, tensors.values()), tokens // fewest))
    parts = zip(*(tensor.tensor_split(count) for tensor in tensors.values()), strict=True)
    return [batch | dict(zip(tensors, part, strict=True)) for part in parts]
