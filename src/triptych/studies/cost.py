"""Measures how a mechanism's operations, decoding state, training time and memory grow with length."""

import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from triptych._support.private_torch import OnAllocation
from triptych.core import CoreConfig, KeyValueCache, Mixer, Stack, Visibility
from triptych.core.mixers import find_mixer
from triptych.studies.matching import count_parameters
from triptych.training.operations import count_operations

_ROUNDS, _DEEPEST_STATE = 5, 8
_SECONDS_FOR_A_LENGTH = 1.5
"""A pass is repeated until it has taken this long in all, but at least twice."""
_BUSY_RATIO = 1.15
"""If wall time exceeds this process's CPU time by this ratio, something else was using its core."""


@dataclass(frozen=True)
class Cost:
    """Holds one mechanism's costs. Each list has a value for each length, or None where it could not be measured."""

    method: str
    parameters: int
    mixer_parameters: int
    lengths: list[int]
    operations: list[float | None] = field(default_factory=list)
    """Counts the operations for each token in the matrix products and convolutions of a forward pass."""
    state_bytes: list[float | None] = field(default_factory=list)
    seconds: list[float | None] = field(default_factory=list)
    peak_bytes: list[float | None] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def measure_costs(cores: Mapping[str, CoreConfig], lengths: Sequence[int], device: torch.device) -> dict[str, Cost]:
    """Measures each config's blocks on one sequence in fp32. They are decoders, unless one of the mixers cannot be."""
    is_causal = all("decoder" in find_mixer(entry).kinds for core in cores.values() for entry in core.mixers)
    first = next(iter(cores.values()))
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "one CPU thread"
    method = (
        f"{'A causal stack' if is_causal else 'An encoder'} of depth {first.layers} and width {first.width}, on one "
        f"sequence, in fp32 on {place}. Operations are those of the forward pass's matrix products and convolutions, "
        "masked scores included. Time, the least of several, and tensors' memory are of a forward and backward pass."
    )
    with _one_thread(), torch.random.fork_rng(devices=[]):
        return {label: _measure(core, list(lengths), device, is_causal, method) for label, core in cores.items()}


def _measure(core: CoreConfig, lengths: list[int], device: torch.device, is_causal: bool, method: str) -> Cost:
    stack = Stack(replace(core, dropout=0.0), decoder=is_causal).to(device)
    mixers = torch.nn.ModuleList(part for part in stack.modules() if isinstance(part, Mixer))
    cost = Cost(method, count_parameters(stack), count_parameters(mixers), lengths)
    visibility, notes = Visibility(causal=is_causal), dict[str, str]()

    def train(x: Tensor) -> None:
        stack.train().zero_grad()
        stack(x, visibility).square().sum().backward()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def seconds(x: Tensor) -> float:
        elapsed, own = _fastest(partial(train, x))
        if device.type == "cpu" and elapsed > _BUSY_RATIO * own > 0:
            notes["busy"] = "other programs were using the processor, so the times may be too long."
        return elapsed

    measures: dict[str, Callable[[Tensor], float | None]] = {
        "operations": lambda x: count_operations(partial(stack.eval(), x, visibility)) / x.shape[1],
        "state_bytes": lambda x: state_bytes(stack.eval(), x) if is_causal else None,
        "seconds": seconds,
        "peak_bytes": lambda x: peak_bytes(partial(train, x), device),
    }
    for length in lengths:
        x = torch.randn(1, length, core.width, device=device)
        for name, measure in measures.items():
            try:
                value = None if name in notes else measure(x)
            except Exception as error:  # A class of the user's may have a longest input, or need too much memory.
                cause = " ".join(str(error).split())[:200]
                value, notes[name] = (
                    None,
                    f"{name.replace('_', ' ')} could not be measured at {length:,} tokens ({cause}).",
                )
            getattr(cost, name).append(value)
    return replace(cost, notes=list(notes.values()))


def state_after(core: CoreConfig, tokens: int) -> int | None:
    """Counts the bytes of a decoder's state after so many tokens, unless its mixers cannot decode from one."""
    with torch.random.fork_rng(devices=[]), suppress(Exception):  # The checker has said what is wrong with a class.
        return state_bytes(Stack(core, decoder=True).eval(), torch.randn(1, tokens, core.width))
    return None


def state_bytes(stack: Stack, x: Tensor) -> int:
    """Counts the bytes that the layers hold after reading `x`, with the spare room of any growing buffer."""

    def tensors(held: object, depth: int = 0) -> Iterator[Tensor]:
        if isinstance(held, Tensor):
            yield held
        elif depth < _DEEPEST_STATE and not isinstance(held, torch.nn.Module | str | type):
            parts = held.values() if isinstance(held, Mapping) else held if isinstance(held, Collection) else None
            names = getattr(held, "__slots__", None) or getattr(held, "__dict__", ())
            for part in [getattr(held, name, None) for name in names] if parts is None else parts:
                yield from tensors(part, depth + 1)

    # It ends with a single token, so that a view of the prompt's activations no longer counts as state.
    cache, causal = KeyValueCache(), Visibility(causal=True)
    with torch.no_grad():
        last = [stack(piece, causal, cache=cache) for piece in (x[:, :-1], x[:, -1:]) if piece.numel()][-1]
        expected = stack(x, causal)[:, -1:]
    if not torch.allclose(last, expected, atol=1e-2, rtol=1e-2):
        raise ValueError("decoding from its state differs from a full pass")
    storages = (tensor.untyped_storage() for tensor in tensors(cache.states))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Returns the peak memory of the tensors that `work` allocates."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    held, sizes = 0, [0]

    def count(change: int) -> None:
        nonlocal held
        sizes.append(held := held + change)

    def follow(storage: torch.UntypedStorage) -> None:
        count(storage.nbytes())
        weakref.finalize(storage, count, -storage.nbytes())

    with OnAllocation(follow):
        work()
    return max(sizes)


def _fastest(work: Callable[[], object]) -> tuple[float, float]:
    """Returns the wall time and the CPU time of the fastest of several passes, in seconds."""
    passes: list[tuple[float, float]] = []
    while len(passes) < 2 or (len(passes) < _ROUNDS and sum(own for own, _ in passes) < _SECONDS_FOR_A_LENGTH):
        clock, own = time.perf_counter(), time.process_time()
        work()
        passes.append((time.perf_counter() - clock, time.process_time() - own))
    return min(passes)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Limits torch to one thread, so that times can be compared between machines with different numbers of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
