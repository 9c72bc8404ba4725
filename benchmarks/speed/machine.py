"""Clocks, memory and what the hardware can do."""

import itertools
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triptych.training.operations import matrix_rate

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def peak_megabytes(device: str = "cpu") -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(device: str, work: Callable[[], Any]) -> tuple[Any, float]:
    started = clock(device)
    return work(), clock(device) - started


def precisions(device: str) -> list[str]:
    """Those in which the device multiplies matrices natively, the narrowest last."""
    is_cuda = device == "cuda"
    has_bf16 = torch.cuda.is_bf16_supported(False) if is_cuda else torch.cpu._is_avx512_bf16_supported()
    return ["fp32", "bf16"] if has_bf16 else ["fp32"]


def survey(device: str, seconds: Callable[[str, str], float], among: Sequence[str], ours: str) -> dict[str, Any]:
    """Finds a peer's fastest attention and precision by their `seconds`, and measures the machine in `ours`."""
    attention, precision = min(itertools.product(("sdpa", "eager"), among), key=lambda pair: seconds(*pair))
    return {
        "device": device,
        "threads": torch.get_num_threads(),
        "best": {"attention": attention, "precision": precision},
        "precision": ours,
        "matmul_rate": matrix_rate(torch.device(device), DTYPES[ours], shortest=0.02),
    }
