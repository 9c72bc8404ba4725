"""Memory of one block's forward and backward pass up to 8,192 tokens, and with the options that torch's kernel lacks.

python -m benchmarks.memory_scaling     # Linux or macOS, with the package installed
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.speed.machine import peak_megabytes
from triptych.core import CoreConfig, Stack, Visibility

LENGTHS = 1024, 2048, 4096, 8192
CASES: dict[str, dict[str, Any]] = {
    "padded": {},
    "causal": {"causal": True},
    "`attention_dropout: 0.1`": {"attention_dropout": 0.1},
    "`positions: alibi`": {"positions": "alibi"},
}


def megabytes(length: int, causal: bool = False, **settings: Any) -> float:
    stack = Stack(CoreConfig(layers=1, **settings))

    def one_pass(tokens: int) -> float:
        visibility = Visibility(causal=True) if causal else Visibility(torch.arange(tokens)[None] < tokens - 1)
        stack(torch.randn(1, tokens, 128), visibility).sum().backward()
        return peak_megabytes()

    return -one_pass(100) + one_pass(length)


def main() -> None:
    print(f"| tokens | {' | '.join(f'{length:,}' for length in LENGTHS)} |\n|{' --- |' * (1 + len(LENGTHS))}")
    # A new process each, since a peak cannot be reset.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, case in CASES.items():
            print(f"| {name} | {' | '.join(f'{pool.submit(megabytes, n, **case).result():,.0f}' for n in LENGTHS)} |")


if __name__ == "__main__":
    main()
