import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.support.tiny import scrambled
from triptych.core import (
    CoreConfig,
    MultiHeadAttention,
    SelfAttention,
    Visibility,
    attend,
    attention,
    dot_product_attention,
)
from triptych.core.kernels.fused import plain_forms

BACKENDS = ["auto", "fused", "explicit"]


def one_query_at_a_time(query, key, value, key_mask, causal):
    output = torch.zeros(*query.shape[:-1], value.shape[-1])
    queries, keys = query.shape[2], key.shape[2]
    for row in range(len(query)):
        for i in range(queries):
            seen = [j for j in range(keys) if key_mask[row, j] and (not causal or j <= i + keys - queries)]
            if seen:
                scores = torch.einsum("hd,hkd->hk", query[row, :, i], key[row, :, seen]) / query.shape[-1] ** 0.5
                output[row, :, i] = torch.einsum("hk,hkd->hd", scores.softmax(-1), value[row, :, seen])
    return output


@pytest.mark.parametrize(("queries", "keys", "causal"), [(1, 1, True), (1, 37, True), (5, 16, False), (3, 9, True)])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_decoding_step_of_many_heads_matches_one_query_at_a_time(queries, keys, causal, is_padded):
    query, (key, value) = torch.randn(8, 4, queries, 24), torch.randn(2, 8, 4, keys + 3, 24)[..., :keys, :]
    key_mask = torch.rand(8, keys) < (0.6 if is_padded else 2)
    key_mask[0] = not is_padded
    with torch.no_grad():
        found, _ = attend(query, key, value, Visibility(key_mask=key_mask if is_padded else None, causal=causal))
    assert_close(found, one_query_at_a_time(query, key, value, key_mask, causal))


def test_the_t_in_gpt():
    words = torch.tensor(
        [
            [-0.2154, 0.6582, 0.2169],
            [0.2750, -0.4114, 0.1158],
            [0.6124, 0.3518, 0.1863],
            [-1.7377, -0.6994, 1.1373],
            [0.9567, 0.0895, 0.0068],
            [-1.0462, 1.2305, -1.1597],
        ]
    )
    context, weights = dot_product_attention(words)
    assert weights[1].tolist() == pytest.approx([0.1300, 0.2283, 0.1845, 0.1663, 0.2213, 0.0697], abs=1e-4)
    assert context[1].tolist() == pytest.approx([-0.0025, 0.0458, 0.1988], abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@given(st.integers(1, 5), st.integers(0, 3), st.booleans(), st.sampled_from([0, 0.3, 0.9]), st.integers(0, 999))
def test_attention_matches_a_loop_over_visible_keys(backend, queries, cached, causal, hidden, seed):
    torch.manual_seed(seed)
    query, (key, value) = torch.randn(2, 3, queries, 4), torch.randn(2, 2, 3, queries + cached, 4)
    key_mask = torch.rand(2, queries + cached) >= hidden
    output, _ = attend(query, key, value, Visibility(key_mask if hidden else None, causal), backend=backend)
    assert_close(output, one_query_at_a_time(query, key, value, key_mask, causal))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_that_sees_nothing_gives_zeros_and_finite_gradients(backend):
    x = torch.randn(2, 1, 3, 4, requires_grad=True)
    output, _ = attend(x, x, x, Visibility(torch.tensor([[False] * 3, [True] * 3])), backend=backend)
    output.sum().backward()
    assert output[0].eq(0).all()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_huge_scores_do_not_overflow(backend):
    x = torch.eye(3)[None, None] * 1e4
    assert_close(attend(x, x, x, backend=backend)[0], x)


@pytest.fixture
def offered(monkeypatch):
    """Treats the CPU as a GPU in 16 bits. The list grows by whether each call may use cuDNN, and flash attention."""
    seen, kernel, cuda = [], attention.F.scaled_dot_product_attention, torch.backends.cuda

    def noting(query, *arguments, **options):
        seen.append((cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled()))
        with sdpa_kernel(SDPBackend.MATH):
            return kernel(query, *arguments, **options)

    monkeypatch.setattr(attention, "_may_use_cudnn", lambda query: True)
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", noting)
    return seen


def test_only_images_whose_length_is_fixed_are_offered_cudnn(offered):
    x = torch.randn(1, 2, 4, 8)
    for visibility in Visibility(causal=True), Visibility(torch.ones(1, 4).bool()), Visibility(grid=(2, 2)):
        attend(x, x, x, visibility)
    assert offered == [(False, True), (False, True), (True, True)]


def test_a_tile_that_the_backward_pass_repeats_is_offered_the_same_kernels(offered):
    x = torch.randn(1, 2, 600, 8, requires_grad=True)
    visibility = Visibility(causal=True, position_bias=lambda offsets, causal: offsets.permute(2, 0, 1) / 100)
    attend(x, x, x, visibility, backend="fused")[0].sum().backward()
    assert offered == [(False, True)] * 4


def test_a_callers_own_choice_of_kernel_is_kept(offered):
    x = torch.randn(1, 2, 4, 8)
    for kernel in SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(kernel):
            attend(x, x, x)
    assert offered == [(False, False), (True, False)]


@pytest.mark.parametrize(("queries", "causal"), [(1, True), (5, False)])
def test_a_step_of_a_large_search_equals_the_fused_kernel(queries, causal):
    query, (key, value) = torch.randn(64, 4, queries, 32), torch.randn(2, 64, 4, 20, 32)
    visibility = Visibility(key_mask=torch.arange(20) < torch.arange(64)[:, None], causal=causal)
    with torch.profiler.profile() as profile:
        output, _ = attend(query, key, value, visibility)
    assert not any("dot_product" in event.name for event in profile.events())
    assert_close(output, attend(query, key, value, visibility, backend="fused")[0])


def test_bf16_on_a_cpu_stays_close_to_fp32():
    x = torch.randn(2, 2, 5, 8).bfloat16()
    assert_close(attend(x, x, x)[0], attend(x.float(), x.float(), x.float(), backend="explicit")[0].bfloat16())


@pytest.mark.parametrize(("keys", "window", "is_fused"), [(512, None, False), (513, None, True), (512, 16, True)])
def test_plain_training_in_bf16_follows_fp32_and_holds_every_score_of_short_inputs_only(keys, window, is_fused):
    inputs, upstream = torch.randn(3, 2, 1, keys, 16).bfloat16(), torch.randn(2, 1, keys, 16).bfloat16()
    visibility = Visibility(key_mask=torch.arange(keys) < torch.tensor([[keys], [300]]), causal=True, window=window)

    def output_and_gradients(x, backend):
        output = attend(*x.requires_grad_(), visibility, backend=backend)[0]
        return torch.cat([output[None], *torch.autograd.grad(output, x, upstream.to(x.dtype))]).float()

    expected = output_and_gradients(inputs.float(), "explicit")
    with plain_forms(), torch.profiler.profile() as profile:
        found = output_and_gradients(inputs, "auto")
    assert any("dot_product" in event.name for event in profile.events()) == is_fused
    assert ((found - expected).flatten(1).norm(dim=1) < 0.01 * expected.flatten(1).norm(dim=1)).all()


def test_single_head_attention_changes_the_width():
    layer, x = SelfAttention(3, 2), torch.randn(4, 6, 3)
    scores = layer.query(x) @ layer.key(x).mT / 2**0.5
    assert_close(layer(x), scores.softmax(-1) @ layer.value(x))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("use", ["self", "causal", "cross"])
def test_multi_head_attention_matches_torch(backend, bias, use):
    ours = scrambled(MultiHeadAttention(CoreConfig(width=12, heads=3, bias=bias, backend=backend)))
    theirs = torch.nn.MultiheadAttention(12, 3, bias=bias, batch_first=True)
    theirs.out_proj.load_state_dict(ours.output.state_dict())
    for name in ["weight", "bias"][: 1 + bias]:
        parts = [getattr(layer, name) for layer in (ours.query, ours.key, ours.value)]
        getattr(theirs, f"in_proj_{name}").data = torch.cat(parts)
    x = torch.randn(2, 5, 12)
    memory = torch.randn(2, 7, 12) if use == "cross" else None
    source = x if memory is None else memory
    real = torch.arange(source.shape[1]) < torch.tensor([[3], [7]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) if use == "causal" else None
    expected, _ = theirs(x, source, source, key_padding_mask=~real, attn_mask=future)
    assert_close(ours(x, Visibility(real, use == "causal"), memory), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_dropout_acts_in_training_only(backend):
    layer, x = MultiHeadAttention(CoreConfig(width=8, attention_dropout=0.5, backend=backend)), torch.randn(2, 5, 8)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))
