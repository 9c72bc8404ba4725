"""What one layer of each mixer costs: in training, in decoding, and beside its plain form and transformers' forms.

python -m benchmarks.mixers [NAME ...]     # Linux or macOS, with the package and its dev extra installed
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.speed.machine import peak_megabytes, timed
from triptych._support.allocator import keep_all_freed_memory
from triptych.core import CoreConfig, FlexStep, KeyValueCache, Visibility
from triptych.core.kernels.fused import plain_forms
from triptych.core.mixers import MIXERS, build_mixer

WIDTH, HEADS, LONG, ROUNDS = 128, 4, 8192, 7
PROBE = 32, 64, 32, 2
"""The batch, tokens, width and heads of a probe."""
CAUSAL = Visibility(causal=True)
Forward = Callable[[Tensor], Tensor]


class ByDistance(FlexStep):
    """A user's score_mod, with a slope to learn for each head."""

    def __init__(self, core: CoreConfig) -> None:
        super().__init__(core)
        self.slopes = nn.Parameter(torch.ones(core.heads))

    def score_mod(self, score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - self.slopes[head] * (query - key).abs() / 64


class Documents(FlexStep):
    """A user's mask_mod, which keeps documents of 512 tokens apart."""

    def mask_mod(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query // 512 == key // 512


STEPS = {"score_mod": ByDistance, "mask_mod": Documents}
POSITIONS = ("alibi", "relative")
RECURRENT = ("linear", "gla", "mamba2", "delta", "gated_delta", "kda", "delta_product")


def mixer(name: str, width: int = WIDTH, heads: int = HEADS) -> nn.Module:
    """Builds a mixer, or softmax with one of the STEPS or POSITIONS."""
    core = CoreConfig(width=width, heads=heads, mixer=name if name in MIXERS else "softmax", bias=False)
    layer = build_mixer(replace(core, positions=name) if name in POSITIONS else core, "decoder", 0)  # type: ignore[arg-type]
    if name in STEPS:
        layer.step = STEPS[name](core)
    return layer


def causal(name: str, *sizes: int) -> Forward:
    return partial(mixer(name, *sizes), visibility=CAUSAL)


def training_pass(forward: Forward, batch: int, tokens: int, width: int = WIDTH) -> Callable[[], None]:
    x = torch.randn(batch, tokens, width, requires_grad=True)
    return lambda: forward(x).square().sum().backward()


def gain_by_kernels(name: str, batch: int, tokens: int, width: int, heads: int) -> float:
    work = training_pass(causal(name, width, heads), batch, tokens, width)
    compiled, plain = fastest(work, plain_forms()(work), rounds=max(ROUNDS, 100_000 // (batch * tokens)))
    return plain / compiled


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
    lengths = (1000, LONG, 10_000)
    # First, since a process starts from its parent's peak.
    memories = {name: [apart(training_memory, name, tokens) for tokens in lengths] for name in {"softmax", *names}}
    keep_all_freed_memory()  # As a training run does. It serves the peers too.
    header = f"ms at {LONG:,} tokens", "over softmax's", f"MB at {LONG:,}", "over softmax's", "at 10,000"
    table("mixer", *header, "10× the length: time", "memory")
    for name in names:
        works = [training_pass(causal(name), 1, tokens) for tokens in lengths]
        rounds = 3 if fastest(works[1], rounds=1)[0] > 0.1 else ROUNDS
        softmax, *times = fastest(training_pass(causal("softmax"), 1, LONG), *works, rounds=rounds)
        memory = memories[name]
        time_cells = f"{1e3 * times[1]:,.0f}", f"{times[1] / softmax:.2f}×"
        shares = (f"{memory[n] / memories['softmax'][n]:.1f}×" for n in (1, 2))
        growth = (f"{long / short:.1f}×" for short, _, long in (times, memory))
        row(f"`{name}`", *time_cells, f"{memory[1]:,.0f}", *shares, *growth)
    table("mixer", "µs a token after 100", "over softmax's", "after 10,000", "kB of state after 100", "after 10,000")
    for name in filter(MIXERS.__contains__, names):
        steps, held = zip(*(decoding_step(name, earlier) for earlier in (100, 10_000)), strict=True)
        softmax, early = fastest(decoding_step("softmax", 100)[0], steps[0], rounds=50)
        sizes = 1e6 * fastest(steps[1], rounds=50)[0], *(part / 1e3 for part in held)
        row(f"`{name}`", f"{1e6 * early:.0f}", f"{early / softmax:.2f}×", *(f"{size:,.0f}" for size in sizes))
    table("gain over the plain form", "32 × 64 tokens at width 32", f"1 × {LONG:,} at width {WIDTH}")
    for name in filter(("softmax", *RECURRENT).__contains__, names):
        row(f"`{name}`", *(f"{gain_by_kernels(name, *sizes):.1f}×" for sizes in (PROBE, (1, LONG, WIDTH, HEADS))))
    table("lead over transformers", "32 × 128 tokens", "4 × 1,024", "1 × 4,096")
    for name in sorted({"gated_delta", "mamba2"} & set(names)):
        row(f"`{name}`", *(f"{lead(name, batch, 4096 // batch):.1f}×" for batch in (32, 4, 1)))


def chosen_names() -> list[str]:
    known = [*MIXERS, *POSITIONS, *STEPS]
    parser = argparse.ArgumentParser("python -m benchmarks.mixers", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(known)}; default: all")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.exit(2, f"error: there is no row {unknown[0]}: choose among {', '.join(known)}.\n")
    return names or known


if __name__ == "__main__":
    main(chosen_names())
