"""Time and memory of one block's forward and backward pass at 1,000 and 10,000 tokens, with and without a window.

python -m benchmarks.window_scaling     # Linux or macOS, with the package installed
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.speed.machine import peak_megabytes
from triptych.core import CoreConfig, Stack, Visibility

WINDOW, BATCH, REPEATS = 128, 4, 5


def measure(length: int, window: int | None) -> tuple[float, float]:
    stack = Stack(CoreConfig(layers=1, positions="rotary", window=window, dropout=0))

    def one_pass(tokens: int) -> float:
        started = time.perf_counter()
        real = Visibility(key_mask=torch.ones(BATCH, tokens, dtype=torch.bool))
        stack(torch.randn(BATCH, tokens, 128), real).sum().backward()
        return time.perf_counter() - started

    one_pass(8)
    before, _ = peak_megabytes(), one_pass(length)
    memory = peak_megabytes() - before
    return statistics.median(one_pass(length) for _ in range(REPEATS)), memory


def main() -> None:
    print("| window | tokens | ms | MB |\n| --- | --- | --- | --- |")
    for window in (WINDOW, None):
        for length in (1000, 10_000):
            # A new process each, since a peak cannot be reset.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, memory = pool.submit(measure, length, window).result()
            print(f"| {window or 'none'} | {length:,} | {1000 * seconds:,.0f} | {memory:,.0f} |")


if __name__ == "__main__":
    main()
