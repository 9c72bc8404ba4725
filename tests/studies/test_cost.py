import json
from types import SimpleNamespace

import pytest
import torch
from torch import profiler

from triptych.core import CoreConfig, Mixer, Stack, Visibility
from triptych.core.mixers import MIXERS
from triptych.studies.cost import measure_costs, peak_bytes
from triptych.training.operations import count_operations

CPU, WIDTH, HIDDEN, LAYERS = torch.device("cpu"), 16, 24, 2
LENGTHS = [64, 128]


def cost(**core):
    config = CoreConfig(width=WIDTH, heads=2, layers=LAYERS, feedforward=HIDDEN, bias=False, **core)
    return measure_costs({"": config}, LENGTHS, CPU)[""]


@pytest.mark.parametrize("backend", ["fused", "explicit"])
def test_softmax_costs_what_its_formula_says(backend):
    found, weights = cost(backend=backend), 4 * WIDTH**2 + 2 * WIDTH * HIDDEN
    assert found.operations == [LAYERS * (2 * weights + 4 * n * WIDTH) for n in LENGTHS]
    assert found.mixer_parameters == LAYERS * 4 * WIDTH**2
    for held, n in zip(found.state_bytes, LENGTHS, strict=True):
        assert 1 <= held / (LAYERS * 2 * n * WIDTH * 4) < 1.35


def test_the_same_products_count_the_same_in_tiles_as_in_a_fused_kernel():
    def operations(mixer):
        stack = Stack(CoreConfig(width=WIDTH, heads=2, layers=1, mixer=mixer), decoder=True).eval()
        return count_operations(lambda: stack(torch.randn(1, 1100, WIDTH), Visibility(causal=True)))

    assert operations("sigmoid") == operations("softmax")


def test_a_recurrent_mixers_state_and_operations_do_not_grow():
    found = cost(mixer="gla")
    assert found.state_bytes == [LAYERS * 2 * (WIDTH // 2) ** 2 * 4] * 2
    assert found.operations[0] == pytest.approx(found.operations[1], rel=0.01)
    assert cost(mixer="none").state_bytes == [0, 0]


def test_peak_memory_is_near_the_profilers(tmp_path):
    stack, x = Stack(CoreConfig(width=WIDTH, heads=2, backend="explicit", dropout=0)), torch.randn(1, 256, WIDTH)

    def work():
        torch.autograd.grad(stack(x, Visibility(causal=True)).square().sum(), list(stack.parameters()))

    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    allocated = [event["args"]["Total Allocated"] for event in events if event.get("name") == "[memory]"]
    assert peak_bytes(work, CPU) == pytest.approx(max(allocated) - min(allocated), rel=0.05)


class Short(Mixer):
    kinds = ("encoder",)

    def forward(self, x, visibility, *, state=None):
        return x * torch.ones(64, 1)[: x.shape[1]]


def test_what_cannot_be_measured_is_left_out_with_its_cause(monkeypatch):
    monkeypatch.setitem(MIXERS, "short", Short)
    found = cost(mixer="short")
    assert (found.state_bytes, found.seconds[1], found.seconds[0] > 0) == ([None, None], None, True)
    assert "An encoder" in found.method
    assert any("seconds could not be measured at 128 tokens" in note for note in found.notes)


class Wrapped(Mixer):
    kinds = ("encoder",)

    def __init__(self, core, kind, layer, recurrent):
        super().__init__(core, kind, layer)
        self.inner = (
            torch.nn.LSTM(WIDTH, WIDTH) if recurrent else torch.nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        )
        self.recurrent = recurrent

    def forward(self, x, visibility, *, state=None):
        return self.inner(x[0])[0][None] if self.recurrent else self.inner(x, x, x, need_weights=False)[0]


def test_torchs_own_layers_are_counted(monkeypatch):
    monkeypatch.setitem(MIXERS, "wrapped", Wrapped)
    assert cost(mixer="wrapped", mixer_args={"recurrent": False}).operations == cost().operations
    lstm = LAYERS * 2 * (8 * WIDTH**2 + 2 * WIDTH * HIDDEN)
    assert cost(mixer="wrapped", mixer_args={"recurrent": True}).operations == [lstm] * 2


class Sum(Mixer):
    def __init__(self, core, kind, layer, remembers):
        super().__init__(core, kind, layer)
        self.remembers = remembers

    def forward(self, x, visibility, *, state=None):
        held = (state if state is not None and self.remembers else {}).setdefault("held", SimpleNamespace(total=0))
        sums = x.cumsum(1) + held.total
        held.total = sums[:, -1:]
        return sums


@pytest.mark.parametrize(("remembers", "held"), [(True, LAYERS * WIDTH * 4), (False, None)])
def test_a_state_counts_inside_an_object_and_only_if_decoding_from_it_works(monkeypatch, remembers, held):
    monkeypatch.setitem(MIXERS, "sum", Sum)
    found = cost(mixer="sum", mixer_args={"remembers": remembers})
    assert found.state_bytes == [held] * 2
    assert any("differs from a full pass" in note for note in found.notes) == (not remembers)
