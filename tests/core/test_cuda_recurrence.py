"""The calls into flash-linear-attention. Its naive forms stand in for its kernels, and `stepwise` is the oracle."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support.no_gpu import import_library, naive_kernels, printed_by, wrong_gradient
from triptych._support.hardware import tf32
from triptych.core import CoreConfig, Stack, Visibility
from triptych.core.kernels.cuda import gate, recurrence
from triptych.core.kernels.fused import plain_forms
from triptych.core.mixers.recurrence import chunked, stepwise

KERNELS = {
    (0, False): "chunk_simple_gla",
    (0, True): "chunk_delta_rule",
    (1, False): "chunk_simple_gla",
    (1, True): "chunk_gated_delta_rule",
    (16, False): "chunk_gla",
    (16, True): "chunk_kda",
}
"""By the width of the decay, and whether the delta rule is on."""


@pytest.fixture
def said(as_on_a_gpu, monkeypatch):
    for name, naive in naive_kernels().items():
        monkeypatch.setattr(import_library(), name, naive)
    return as_on_a_gpu


def drawn(decay_width=1, has_beta=True, dtype=torch.bfloat16, tokens=40, width=16):
    query, key = F.normalize(torch.randn(2, 2, 3, tokens, width), dim=-1).to(dtype)
    log_decay = -torch.rand(2, 3, tokens, decay_width) / 4 if decay_width else None
    beta = 2 * torch.rand(2, 3, tokens, 1) if has_beta else None
    inputs = query, key, torch.randn(2, 3, tokens, 24).to(dtype), log_decay, beta, torch.randn(2, 3, width, 24)
    return [None if x is None else x.clone().requires_grad_() for x in inputs]


def scan(*inputs):
    return recurrence.scan(*inputs, chunked)


def oracle(*inputs):
    return stepwise(*(None if x is None else x.float() for x in inputs))


def with_gradients(results, inputs):
    loss = sum((x.float() * torch.arange(x.numel()).view_as(x).cos()).sum() for x in results)
    return [x.float() for x in (*results, *torch.autograd.grad(loss, [x for x in inputs if x is not None]))]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)])
@pytest.mark.parametrize(("decay_width", "has_beta"), KERNELS)
def test_every_combination_matches_the_recurrence_in_outputs_and_gradients(said, decay_width, has_beta, dtype, limit):
    inputs = drawn(decay_width, has_beta, dtype)
    with tf32(True):
        results = scan(*inputs)
    assert (said(), results[0].dtype, results[1].dtype) == ([], dtype, torch.float32)
    for found, wanted in zip(with_gradients(results, inputs), with_gradients(oracle(*inputs), inputs), strict=True):
        assert (found - wanted).norm() < limit * wanted.norm()
    if dtype == torch.bfloat16:
        assert [kernel.name for kernel in gate.verdicts] == [KERNELS[decay_width, has_beta]]


@pytest.mark.parametrize(
    ("argument", "name"),
    [(0, "queries"), (1, "keys"), (2, "values"), ("g", "log decays"), ("beta", "β"), ("initial_state", "first memory")],
)
def test_a_kernel_that_is_wrong_in_one_gradient_is_turned_down_once(said, monkeypatch, argument, name):
    def faulty(*arguments, **named):
        calls.append(1)
        given = dict(enumerate(arguments)) | named
        given[argument] = wrong_gradient(given[argument])
        arguments = [given.pop(place) for place in range(3)]
        return right(*arguments, **given)

    right, calls = import_library().chunk_kda, []
    monkeypatch.setattr(import_library(), "chunk_kda", faulty)
    with torch.inference_mode():  # The gradients are checked even where the caller has none.
        assert [scan(*drawn(16)), scan(*drawn(16, tokens=50))] == [None, None]
    (warning,) = said()
    assert f"{name} is off by 2.0e-01" in warning
    assert (len(calls), warning.startswith("chunk_kda in bfloat16")) == (1, True)
    assert scan(*drawn(has_beta=False)) is not None


def refusing(*arguments, **named):
    raise RuntimeError("This Triton gives\nwrong results.")


def not_finite(q, k, v, initial_state, **named):
    return v * torch.nan, initial_state * 1


@pytest.mark.parametrize(
    ("kernel", "reason"), [(refusing, "RuntimeError: This Triton gives wrong results."), (not_finite, "off by inf")]
)
def test_a_kernel_that_raises_or_gives_nan_is_turned_down(said, monkeypatch, kernel, reason):
    monkeypatch.setattr(import_library(), "chunk_kda", kernel)
    assert scan(*drawn(16)) is None
    assert reason in said()[0]


@pytest.mark.parametrize("decay_width", [0, 1])
@pytest.mark.parametrize(("has_beta", "stand_in"), [(False, "chunk_gla"), (True, "chunk_kda")])
def test_a_kernel_for_channels_stands_in_for_a_refused_one_for_heads(
    said, monkeypatch, decay_width, has_beta, stand_in
):
    monkeypatch.setattr(import_library(), KERNELS[1, has_beta], refusing)
    inputs = drawn(decay_width, has_beta, torch.float32)
    with tf32(True):
        results = scan(*inputs)
    assert_close(with_gradients(results, inputs), with_gradients(oracle(*inputs), inputs), rtol=1e-3, atol=1e-4)
    (warning,) = said()
    assert warning.endswith(f"{stand_in} takes its place.")


def test_a_lack_of_memory_is_no_verdict(said, monkeypatch):
    def starved(*arguments, **named):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(import_library(), "chunk_gated_delta_rule", starved)
    with pytest.raises(torch.OutOfMemoryError):
        scan(*drawn())
    assert not gate.verdicts


def test_the_check_changes_no_result_random_stream_or_checkpointed_gradient(said):
    def drawing(*inputs):
        torch.rand(1)
        return chunked(*inputs)

    inputs, state, passes = drawn(), torch.get_rng_state(), []
    for _ in range(2):  # Only the first has a check in it, as in a resumed run.
        with torch.autocast("cpu"):
            results = checkpoint(recurrence.scan, *inputs, drawing, use_reentrant=False)
        passes.append(with_gradients(results, inputs))
    assert_close(*passes, rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)


def test_no_run_gets_coarser_products_than_it_asked_for(said):
    inputs = drawn(0, False, torch.float32)
    with tf32(False):
        assert [scan(*inputs), scan(*inputs)] == [None, None]
        with torch.autocast("cpu"):
            assert scan(*inputs)[0].dtype == torch.float32
            assert scan(*drawn(0, False, torch.float64)) is None
    assert [kernel.precision for kernel in gate.verdicts] == ["bfloat16"]
    (note,) = said()
    assert "at full precision" in note


def test_fp16_inputs_keep_the_range_of_fp32(said):
    query, key, value, *_ = drawn(0, False, torch.float16)
    inputs = query.float() * 1e-8, key.float() * 1e6, value, None, None
    output, _ = scan(*inputs, None)
    assert_close(output, oracle(*inputs, torch.zeros(2, 3, 16, 24))[0].half())


def test_what_the_kernels_cannot_take_is_left_to_the_plain_form(said, monkeypatch):
    assert scan(*drawn(tokens=1)) is None
    with gate.without_gpu_kernels():
        assert scan(*drawn()) is None
    with plain_forms():
        assert scan(*drawn()) is None
    assert said() == []
    with FlopCounterMode(display=False):
        assert scan(*drawn()) is None
    assert scan(*drawn(width=8)) is None
    assert scan(*[torch.zeros(1, 1, 40, 16).bfloat16().expand(2**16, -1, -1, -1)] * 3, None, None, None) is None
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert scan(*drawn()) is None
    monkeypatch.setattr(recurrence, "IS_INSTALLED", False)
    assert [scan(*drawn()), scan(*drawn())] == [None, None]
    for note, reason in zip(said(), ["mode", "widths 8 and 24", "65,535", "deterministic", ".[fla]"], strict=True):
        assert reason in note
    assert not gate.verdicts


@pytest.mark.parametrize("mixer", ["linear", "gla", "mamba2", "delta", "gated_delta"])
def test_a_mixer_gets_its_kernel_and_matches_its_explicit_form(said, mixer):
    core = CoreConfig(width=32, heads=2, layers=1, dropout=0.0, mixer=mixer)
    stack, explicit = Stack(core), Stack(replace(core, backend="explicit"))
    explicit.load_state_dict(stack.state_dict())
    x, padded = torch.randn(2, 40, 32), Visibility(torch.arange(40) < torch.tensor([[40], [25]]))
    for visibility in (padded, Visibility(causal=True)):
        with tf32(True):
            results = [with_gradients([s(x, visibility)], list(s.parameters())) for s in (stack, explicit)]
        assert_close(*results, rtol=1e-3, atol=1e-3)
    assert [verdict.is_trusted for verdict in gate.verdicts.values()] == [True]


def test_a_cpu_gets_no_kernel():
    assert scan(*drawn()) is None


def test_a_compiled_model_calls_the_kernel_between_its_graphs(said):
    def layer(query, *others):
        return recurrence.scan(2 * query, *others, chunked)[0] + 1

    inputs = drawn(0, False)
    assert_close(torch.compile(layer, backend="eager")(*inputs), layer(*inputs))
    assert said() == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_real_kernels_pass_the_check_under_tritons_interpreter(dtype):
    import_library()
    verdicts = printed_by("interpreted_fla", dtype)
    assert [is_trusted for _, is_trusted, _ in verdicts] == [True] * len(KERNELS), verdicts
