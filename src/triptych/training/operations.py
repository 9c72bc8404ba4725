"""Counts the floating-point operations of training, and measures how many a device can do in a second."""

import itertools
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import move_data_to_device
from torch.utils import flop_counter

import triptych.nn.token_loss  # noqa: F401 (It registers the operator that is counted below.)
from triptych._support.private_api import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from triptych.core.auxiliary import collect_auxiliary
from triptych.core.kernels.cuda.gate import without_gpu_kernels
from triptych.data.loader import Batch, PlannedData
from triptych.testing.leaks import own_randomness

_BATCHES_SURVEYED, _EXAMPLES_COUNTED = 256, 3
_LARGEST_SIDE = 8192


def count_operations(work: Callable[[], object]) -> int:
    """Counts the operations in the matrix products and convolutions of `work`, masked scores included."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(query, key, value)

    def attention_backward(_gradient: Any, *shapes: Any, **__: Any) -> int:
        return 2 * attention(*shapes)

    def token_loss(features: Any, table: Any, *rest: Any, **__: Any) -> int:
        trains_table = rest[-1]
        return 2 * features[0] * table[0] * table[1] * (3 if trains_table else 2)

    # torch's counter knows the fused attention of GPUs only.
    formulas = {CPU_ATTENTION: attention, CPU_ATTENTION_BACKWARD: attention_backward}
    formulas[torch.ops.triptych.token_loss] = token_loss
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)
    # Without gradients or with these libraries, torch's own attention and RNNs take kernels that it does not count.
    with (
        torch.enable_grad(),
        torch.backends.mkldnn.flags(False, allow_tf32=None),
        torch.backends.cudnn.flags(False),
        without_gpu_kernels(),
        counter,
    ):
        work()
    return counter.get_total_flops()


def mean_batch(module: Any, data: PlannedData) -> tuple[float, float]:
    """Estimates the operations of a batch's forward and backward pass, and the examples or tokens that it holds.

    It counts a few examples, each alone and so without padding, and scales them to the lengths in the plan.
    """
    shards = list(itertools.islice(data.plan.shards(data.seed, 0), _BATCHES_SURVEYED))
    rows, units = np.concatenate([shard.rows for shard in shards]), sum(shard.units for shard in shards)
    known = getattr(data, "training_lengths", None)
    lengths = np.ones(len(rows)) if known is None else np.maximum(known[rows], 1)
    # Each counted example stands for an equal share of the tokens, from the shortest examples to the longest.
    order = np.lexsort((rows, lengths))
    middles = (np.arange(_EXAMPLES_COUNTED) + 0.5) / _EXAMPLES_COUNTED * lengths.sum()
    by_shapes, rates = dict[str, int](), []
    for place in order[np.searchsorted(lengths[order].cumsum(), middles)]:
        with own_randomness(module.device):
            batch = data.batch_of(shards[0]._replace(rows=rows[[place]]))
            shapes = str([getattr(part, "shape", None) for part in batch.values()])
            if shapes not in by_shapes:
                by_shapes[shapes] = count_operations(partial(_train_on, module, batch))
        # The work grows with what an example reads, and with the terms that it adds to the loss.
        rates.append(by_shapes[shapes] / (lengths[place] + int(module.loss_terms(batch))))
    return float(np.mean(rates) * (lengths.sum() + units)) / len(shards), units / len(shards)


def _train_on(module: Any, batch: Batch) -> None:
    with collect_auxiliary():
        module.batch_loss(move_data_to_device(batch, module.device)).backward()


@cache
def matrix_rate(device: torch.device, precision: torch.dtype, shortest: float = 0.001) -> float:
    """Measures torch's fastest product, in operations a second. Matrices grow until it takes `shortest` seconds."""
    generator, side, best = torch.Generator(device), 128, 0.0
    while True:
        x = torch.rand(side, side, generator=generator, device=device).to(precision)
        products = [partial(torch.mm, x, x)]
        # In fp32 torch calls MKL, which reaches less than half of oneDNN's rate on AMD's processors.
        if device.type == "cpu" and precision == torch.float32 and torch.backends.mkldnn.is_available():
            products.append(partial(F.linear, x.to_mkldnn(), x.to_mkldnn()))
        seconds = min(_seconds(product, device) for product in products for _ in range(4))
        best = max(best, 2 * side**3 / seconds)
        if seconds >= shortest or side == _LARGEST_SIDE:
            return best
        side *= 2


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started
