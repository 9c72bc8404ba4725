"""The calls into FlexAttention, against explicit attention. torch's reference form stands in for its GPU kernel."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.no_gpu import printed_by, training_flex_attention, wrong_gradient
from triptych.core import CoreConfig, FlexStep, Visibility
from triptych.core.kernels.cuda import flex, gate
from triptych.core.kernels.mods import Mods, fold
from triptych.core.positions import Alibi, LearnedBias

CORE = CoreConfig(width=32, heads=2, backend="explicit")


@pytest.fixture
def said(as_on_a_gpu):
    with training_flex_attention():
        yield as_on_a_gpu


class Gaps:
    """Biases a score by the gap between two running sums, as forgetting attention does."""

    def __init__(self, steps):
        self.of_queries, self.of_keys = steps.cumsum(-1), steps.cumsum(-1)

    def __call__(self, queries, keys):
        return self.of_queries[..., queries, None] - self.of_keys[..., None, keys]

    def at(self, batch, head, query, key):
        return self.of_queries[batch, head, query] - self.of_keys[batch, head, key]


def learned_bias():
    bias = LearnedBias(CORE)
    torch.nn.init.normal_(bias.table, std=0.3)
    return bias


def padding(tokens):
    return torch.arange(tokens) < torch.tensor([[tokens], [tokens // 2], [0]])


def strided(batch, head, query, key):
    return (query - key + batch) % (head + 2) == 0


def looking_up(table):
    return lambda score, batch, head, query, key: score.tanh() + table[head, (query - key) % 4]


def plain(query, key, value, visibility, score_mod=None, mask_mod=None):
    step = FlexStep(CORE)
    step.score_mod, step.mask_mod = score_mod, mask_mod
    with gate.without_gpu_kernels():
        return step(query, key, value, visibility)


def attend(inputs, visibility, score_mod=None, mask_mod=None, checked_against=None):
    oracle = partial(plain, score_mod=checked_against or score_mod, mask_mod=mask_mod)
    return flex.attend(*inputs, visibility, score_mod, mask_mod, oracle)


def drawn(queries=140, keys=140, width=16):
    return [torch.randn(3, 2, tokens, width, requires_grad=True) for tokens in (queries, keys, keys)]


@pytest.mark.parametrize("queries", [13, 5])
@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", [{}, {"global_tokens": 2}, {"grid": (3, 4), "global_tokens": 1}])
def test_the_folded_functions_give_the_mask_and_biases_of_the_visibility(layout, causal, window, queries):
    query, key, _ = drawn(queries, 13)
    visibility = Visibility(padding(13), causal, window, **layout, score_bias=Gaps(torch.randn(3, 2, 13)))
    indices = torch.meshgrid(*map(torch.arange, (3, 2, queries, 13)), indexing="ij")
    for bias in (Alibi(CORE), learned_bias()):
        biased = replace(visibility, position_bias=bias)
        mods = fold(query, key, biased, Mods(None, None))
        found = mods.score(torch.zeros(()), *indices).where(
            create_mask(mods.mask, 3, 2, queries, 13, "cpu"), -torch.inf
        )
        assert_close(found, biased.as_scores(query, key))


@pytest.mark.slow
def test_functions_and_visibility_together_match_in_outputs_and_all_gradients(said):
    inputs, table, bias = drawn(310, 400), torch.randn(2, 4, requires_grad=True), learned_bias()
    steps = (-torch.rand(3, 2, 400) / 20).requires_grad_()
    results = []
    for form in (attend, lambda inputs, *rest: plain(*inputs, *rest)):
        visibility = Visibility(padding(400), True, 150, position_bias=bias, score_bias=Gaps(steps.tanh()))
        output = form(inputs, visibility, looking_up(table), strided)
        assert said() == []
        results.append([output, *torch.autograd.grad(output.sin().sum(), [*inputs, table, bias.table, steps])])
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_wrong_gradient_of_a_captured_tensor_is_turned_down_once_and_only_for_training(said):
    table = torch.randn(2, 4, requires_grad=True)

    def faulty(score, batch, head, query, key):
        return score.tanh() + wrong_gradient(table[head, (query - key) % 4])

    call = partial(attend, drawn(), Visibility(), faulty, checked_against=looking_up(table))
    with torch.inference_mode():
        assert call() is not None
    assert [call(), call()] == [None, None]
    assert ["the gradient of captured tensor 1 is off by 2.0e-01" in warning for warning in said()] == [True, True]
    assert table.grad is None


def test_a_kernel_that_outgrows_the_shared_memory_runs_in_one_stage(said, monkeypatch):
    def small_card(*inputs, kernel_options):
        if kernel_options != {"num_stages": 1}:
            raise RuntimeError("out of resource")
        return flex_attention(*inputs, kernel_options=kernel_options)

    create_block_mask, flex_attention = flex._compiled()
    monkeypatch.setattr(flex, "_compiled", lambda: (create_block_mask, small_card))
    inputs, visibility = drawn(), Visibility(position_bias=Alibi(CORE))
    with torch.no_grad():
        assert_close(attend(inputs, visibility), plain(*inputs, visibility))
    (warning,) = said()
    assert warning.endswith("FlexAttention in one stage takes its place.")


def test_the_check_never_uses_up_the_graph_between_two_captured_tensors(said):
    table = torch.randn(2, requires_grad=True)
    derived = table.exp()
    assert attend(drawn(), Visibility(), lambda score, batch, head, *_: score * table[head] * derived[head]) is None
    assert "derives from another" in said()[0]
    assert_close(torch.autograd.grad(derived.sum(), table)[0], derived)


@pytest.mark.slow
def test_a_verdict_serves_new_closures_and_lengths_but_no_other_function(said):
    for tokens in (140, 200):
        assert attend(drawn(tokens, tokens), Visibility(), looking_up(torch.randn(2, 4))) is not None
    assert len(gate.verdicts) == 1
    assert attend(drawn(), Visibility(), looking_up(torch.randn(2, 4, requires_grad=True))) is not None
    assert attend(drawn(), Visibility(), lambda score, *indices: score.sin()) is not None
    assert len(gate.verdicts) == 3


@pytest.mark.slow
def test_the_check_works_in_bf16_under_checkpointing_and_leaves_the_random_stream(said):
    shift, inputs, state, passes = torch.ones(2, requires_grad=True), drawn(), torch.get_rng_state(), []

    def layer(*inputs):
        shifts = shift.exp()  # Softmax ignores a shift, so this gradient is zero but for rounding.
        return attend(inputs, Visibility(window=20), lambda score, batch, head, *_: score + shifts[head]).sin()

    for _ in range(2):
        with torch.autocast("cpu"):
            output = checkpoint(layer, *inputs, use_reentrant=False)
        passes.append([output, *torch.autograd.grad(output.sum(), [*inputs, shift])])
    assert (said(), output.dtype) == ([], torch.bfloat16)
    assert_close(*passes, rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)


@pytest.mark.slow
def test_a_graph_that_cannot_be_compiled_later_leaves_the_run_going(said):
    def refusing(graph, inputs):
        raise RuntimeError("This shape has no kernel.")

    assert attend(drawn(), Visibility(window=3)) is not None
    with torch.compiler.set_stance(force_backend=refusing):
        assert attend([x[:1] for x in drawn()], Visibility(window=3)) is None
    assert "This shape has no kernel" in said()[0]


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="it changes the inside of this series' compiler")
def test_inductors_gpu_kernels_pass_the_check_under_tritons_interpreter():
    pytest.importorskip("triton")
    ((_, is_trusted, evidence),) = printed_by("interpreted_flex")
    assert is_trusted, evidence


def test_what_needs_no_kernel_or_has_none_is_left_to_the_plain_form(said):
    near = Visibility(window=3)
    assert attend(drawn(), Visibility(padding(140), causal=True)) is None
    assert attend(drawn(queries=1), near) is None
    assert said() == []
    assert attend(drawn(width=8), near) is None
    assert attend([x.double() for x in drawn()], near) is None
    assert attend(drawn(), Visibility(score_bias=lambda queries, keys: queries[:, None] - keys)) is None
    assert attend(drawn(), near, lambda score, *indices: score.missing) is None
    for note, reason in zip(said(), ["narrower than 16", "fp64", "score bias", "AttributeError"], strict=True):
        assert reason in note
    assert not gate.verdicts


def test_a_cpu_gets_no_kernel():
    assert attend(drawn(), Visibility(window=3)) is None
