"""What one layer of each mixer costs at width 128: in training, in decoding, and beside transformers' PyTorch forms.

python -m benchmarks.mixers [NAME ...]     # Linux or macOS, with the package and its dev extra installed
"""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.speed.machine import peak_megabytes, timed
from triptych._support.allocator import keep_all_freed_memory
from triptych.core import CoreConfig, KeyValueCache, Visibility
from triptych.core.mixers import MIXERS, build_mixer

WIDTH, HEADS, LONG, ROUNDS = 128, 4, 8192, 7
CAUSAL = Visibility(causal=True)
Forward = Callable[[Tensor], Tensor]


def mixer(name: str) -> nn.Module:
    return build_mixer(CoreConfig(width=WIDTH, heads=HEADS, mixer=name, bias=False), "decoder", 0)


def causal(name: str) -> Forward:
    return partial(mixer(name), visibility=CAUSAL)


def training_pass(forward: Forward, batch: int, tokens: int) -> Callable[[], None]:
    x = torch.randn(batch, tokens, WIDTH, requires_grad=True)
    return lambda: forward(x).square().sum().backward()


def fastest(*works: Callable[[], Any], rounds: int = ROUNDS) -> list[float]:
    """The least seconds of each. They take turns, so that the machine's drift meets all alike."""
    return list(map(min, zip(*([timed("cpu", work)[1] for work in works] for _ in range(rounds)), strict=True)))


def training_memory(name: str, tokens: int) -> float:
    """The rise in the process's peak megabytes."""
    training_pass(forward := causal(name), 1, 64)()
    before = peak_megabytes()
    training_pass(forward, 1, tokens)()
    return peak_megabytes() - before


def decoding_step(name: str, earlier: int) -> tuple[Callable[[], None], int]:
    """One more token after so many, and the bytes of the state."""
    layer, cache = mixer(name).eval(), KeyValueCache()

    @torch.inference_mode()
    def feed(tokens: int = 1) -> None:
        layer(torch.randn(1, tokens, WIDTH), CAUSAL, state=cache.state(layer))
        cache.length += tokens

    feed(earlier)
    return feed, sum(part.untyped_storage().nbytes() for part in cache.state(layer).values())


def peer(name: str, chunk: int) -> Forward:
    """With as many weights as ours."""
    from transformers import Mamba2Config, Qwen3NextConfig
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    head = WIDTH // HEADS
    shape: dict[str, Any]
    if name == "mamba2":
        shape = {"num_heads": HEADS, "head_dim": 2 * head, "state_size": head, "n_groups": 1, "chunk_size": chunk}
        return Mamba2Mixer(Mamba2Config(hidden_size=WIDTH, **shape), 0)
    shape = {f"linear_num_{part}_heads": HEADS for part in ("key", "value")}
    shape |= {f"linear_{part}_head_dim": head for part in ("key", "value")}
    layer = qwen.Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=WIDTH, **shape), 0)
    rule = partial(qwen.torch_chunk_gated_delta_rule, chunk_size=chunk)  # Its config has no chunk size.
    return mock.patch.object(qwen, "torch_chunk_gated_delta_rule", rule)(lambda x: layer(x))


def lead(name: str, batch: int, tokens: int) -> float:
    """Over the peer at its best chunk size."""
    contenders = [causal(name), *(peer(name, chunk) for chunk in (16, 32, 64, 128))]
    ours, *theirs = fastest(*(training_pass(forward, batch, tokens) for forward in contenders))
    return min(theirs) / ours


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, since a peak cannot be reset."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def table(*header: str) -> None:
    print()
    row(*header)
    row(*["---"] * len(header))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main(names: list[str]) -> None:
    lengths, rows = (1000, 10_000), []
    # First, since a process starts from its parent's peak.
    memories = {name: [apart(training_memory, name, tokens) for tokens in lengths] for name in names}
    keep_all_freed_memory()  # As a training run does. It serves the peers too.
    table("mixer", f"ms at {LONG:,} tokens", "speed over softmax", "MB at 10,000", "10× the length: time", "memory")
    for name in names:
        works = [training_pass(causal(name), 1, tokens) for tokens in (LONG, *lengths)]
        rounds = 3 if fastest(works[0], rounds=1)[0] > 0.5 else ROUNDS
        softmax, seconds, *times = fastest(training_pass(causal("softmax"), 1, LONG), *works, rounds=rounds)
        growth = (f"{long / short:.1f}×" for short, long in (times, memories[name]))
        row(f"`{name}`", f"{1e3 * seconds:,.0f}", f"{softmax / seconds:.1f}×", f"{memories[name][1]:,.0f}", *growth)
        steps, held = zip(*(decoding_step(name, earlier) for earlier in (100, 10_000)), strict=True)
        sizes = [1e6 * part for part in fastest(*steps, rounds=50)] + [part / 1e3 for part in held]
        rows.append([f"`{name}`", *(f"{size:,.0f}" for size in sizes)])
    table("mixer", "µs a token after 100", "after 10,000", "kB of state after 100", "after 10,000")
    for cells in rows:
        row(*cells)
    table("lead over transformers", "32 × 128 tokens", "4 × 1,024", "1 × 4,096")
    for name in sorted({"gated_delta", "mamba2"} & set(names)):
        row(f"`{name}`", *(f"{lead(name, batch, 4096 // batch):.1f}×" for batch in (32, 4, 1)))


if __name__ == "__main__":
    main(sys.argv[1:] or list(MIXERS))
