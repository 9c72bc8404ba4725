"""A user's mixer that refuses a CPU, as a Triton kernel does, must be checked on the GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.parts import Checks, Failed, Setup, Skipped
from benchmarks.gpu.runs import results, short, train
from triptych.core import CoreConfig, Mixer, State, Visibility
from triptych.core.config import Kind
from triptych.testing import check_attention


def refuse_cpu(x: Tensor) -> None:
    """A rehearsal has no other device, so there it lets the CPU pass."""
    if x.is_cpu and torch.accelerator.is_available():
        raise ValueError("This kernel takes no CPU tensor.")


class RunningMean(Mixer):
    def __init__(self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(core, kind, layer)
        self.scale = torch.nn.Parameter(torch.ones(core.width))

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        refuse_cpu(x)
        terms = visibility.without_padding(torch.cat([x, torch.ones_like(x[..., :1])], -1).float())
        sums = self.add_up(terms, visibility.causal)
        if state is not None:
            sums = sums + state.get("sums", 0)
            state["sums"] = sums[:, -1:]
        return (self.scale * sums[..., :-1] / sums[..., -1:].clamp(min=1)).to(x.dtype)

    def add_up(self, terms: Tensor, causal: bool) -> Tensor:
        return terms.cumsum(1) if causal else terms.sum(1, keepdim=True).expand_as(terms)


class Leaking(RunningMean):
    def add_up(self, terms: Tensor, causal: bool) -> Tensor:
        return super().add_up(terms, causal) + causal * 1e-3 * terms.roll(-1, 1)


def checks(setup: Setup) -> Checks:
    return {"check_attention": by_itself, "a run": partial(in_a_run, setup)}


def findings(found: type, **options: Any) -> str | None:
    try:
        check_attention(found, **options)
    except AssertionError as error:
        return str(error)
    return None


def by_itself() -> str:
    if broken := findings(RunningMean):
        raise Failed(broken)
    if "- causality:" not in (leak := findings(Leaking) or "The leaking mixer passed."):
        raise Failed(leak)
    return f"a sound mixer passes, and {leak}"


def in_a_run(setup: Setup) -> str:
    if setup.is_rehearsal and torch.accelerator.is_available():
        raise Skipped("on this machine the mixer refuses the CPU")
    flags = [*short("language-model"), f"--model.core.mixer={__name__}.RunningMean", "--model.core.positions=learned"]
    if broken := results(train(setup, "language-model", flags))["attention"]["broken_invariants"]:
        raise Failed(broken[0])
    return "it trains, and breaks no invariant"
