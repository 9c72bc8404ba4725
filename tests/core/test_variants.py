"""Each variant against its formula or a reference library. test_stack.py draws their combinations."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaModel
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.t5.modeling_t5 import T5Attention

from tests.support.tiny import scrambled
from triptych.core import Block, CoreConfig, MultiHeadAttention, Stack, Visibility, attend, capture_attention
from triptych.core.positions import AbsolutePositions, Alibi, LearnedBias, Rotary

PLAIN = CoreConfig(width=16, heads=4, layers=2, feedforward=24, dropout=0)


@pytest.mark.parametrize("key_value_heads", [1, 2, 4])
def test_rotary_grouped_queries_rms_norm_and_swiglu_make_llama(key_value_heads):
    config = replace(
        PLAIN, positions="rotary", key_value_heads=key_value_heads, norm="rms", activation="swiglu", bias=False
    )
    ours = scrambled(Stack(config))
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    theirs = LlamaModel(LlamaConfig(vocab_size=8, num_key_value_heads=key_value_heads, **shape))
    theirs.norm.weight = ours.norm.weight
    for block, layer in zip(ours.blocks, theirs.layers, strict=True):
        attention, feedforward = block.self_attention.sublayer, block.feedforward.sublayer
        for name in ("query", "key", "value", "output"):
            setattr(layer.self_attn, f"{name[0]}_proj", getattr(attention, name))
        layer.mlp.gate_proj.weight.data, layer.mlp.up_proj.weight.data = feedforward.input.weight.chunk(2)
        layer.mlp.down_proj = feedforward.output
        layer.input_layernorm.weight = block.self_attention.norm.weight
        layer.post_attention_layernorm.weight = block.feedforward.norm.weight
    x = torch.randn(2, 9, 16)
    assert_close(ours(x, Visibility(causal=True)), theirs(inputs_embeds=x).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_rotary_on_a_grid_multiplies_by_a_complex_turn_for_each_axis():
    x, grid = torch.randn(1, 1, 1 + 6, 8), Visibility(grid=(2, 3), global_tokens=1)
    angles = [[0] * 4] + [[row, row / 10, column, column / 10] for row in range(2) for column in range(3)]
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * torch.tensor(angles))
    assert_close(Rotary(PLAIN).rotate(x, grid, start=0), torch.cat([turned.real, turned.imag], dim=-1))


@pytest.mark.parametrize("heads", [1, 3, 4, 6, 12])
def test_alibi_matches_bloom(heads):
    x, visibility = (
        torch.zeros(1, heads, 5, 2),
        Visibility(causal=True, position_bias=Alibi(CoreConfig(width=12, heads=heads))),
    )
    theirs = build_alibi_tensor(torch.ones(1, 5), heads, torch.float32) + torch.full((5, 5), -torch.inf).triu(1)
    assert_close(attend(x, x, x, visibility, backend="explicit")[1][0], theirs.softmax(-1))


def test_alibi_on_a_grid_uses_the_distance_between_patches():
    visibility = Visibility(grid=(4, 5), global_tokens=1, position_bias=Alibi(PLAIN))
    bias = visibility.bias(torch.arange(21), torch.arange(21))[0, 0]
    assert bias[1, 20] == -0.25 * 5
    assert not bias[0].any()
    assert not bias[:, 0].any()


@pytest.mark.parametrize("causal", [False, True])
def test_the_learned_bias_uses_t5s_buckets(causal):
    scheme, offsets = scrambled(LearnedBias(PLAIN)), torch.arange(-300, 300)
    buckets = T5Attention._relative_position_bucket(offsets, bidirectional=not causal)
    assert_close(scheme(offsets[None, :, None], causal)[:, 0], 2 * scheme.table[0, buckets].T)


def test_qk_norm_and_the_gate_follow_their_formulas():
    layer, x = scrambled(MultiHeadAttention(replace(PLAIN, qk_norm=True, gated_output=True))), torch.randn(2, 5, 16)
    query, key, value = (part(x).view(2, 5, 4, 4).transpose(1, 2) for part in (layer.query, layer.key, layer.value))
    query = F.normalize(query, dim=-1) * 2 * layer.query_norm.weight
    key = F.normalize(key, dim=-1) * 2 * layer.key_norm.weight
    attended = ((query @ key.mT / 2).softmax(-1) @ value).transpose(1, 2).flatten(2)
    assert_close(layer(x), layer.output(attended * layer.gate.projection(x).sigmoid()), atol=1e-4, rtol=1e-4)


def test_relu_and_layer_scale_follow_their_formulas():
    branch, x = Block(replace(PLAIN, activation="relu", layer_scale=0.1)).feedforward, torch.randn(2, 3, 16)
    assert_close(branch(x), 0.1 * branch.sublayer.output(branch.sublayer.input(branch.norm(x)).clamp(min=0)))


@pytest.mark.parametrize(("layer", "rate"), [(0, 0.2), (1, 0.4)])
def test_stochastic_depth_skips_whole_examples_and_keeps_the_mean(layer, rate):
    branch, x = Block(replace(PLAIN, stochastic_depth=0.4), layer).feedforward, torch.randn(2000, 2, 16)
    added = branch(x)
    skipped = added.eq(0).flatten(1).all(1)
    assert skipped.float().mean() == pytest.approx(rate, abs=0.03)
    assert_close(added[~skipped] * (1 - rate), branch.eval()(x)[~skipped])


def test_a_window_is_a_band_or_a_square_and_spares_global_tokens_and_cross_attention():
    block = Block(replace(PLAIN, window=1), cross=True)
    with capture_attention(block) as captured:
        block(torch.randn(1, 10, 16), memory=torch.randn(1, 6, 16))
        block(torch.randn(1, 10, 16), Visibility(grid=(3, 3), global_tokens=1), torch.randn(1, 6, 16))
    band, square = (weights[0, 0] > 0 for weights in captured["self_attention.sublayer"])
    assert torch.equal(band, torch.ones(10, 10, dtype=torch.bool).triu(-1).tril(1))
    assert square[0].all()
    assert square[1].nonzero().flatten().tolist() == [0, 1, 2, 4, 5]
    assert captured["cross_attention.sublayer"][0].gt(0).all()


@pytest.mark.parametrize(
    "visibility",
    [
        Visibility(window=5),
        Visibility(window=70, causal=True),
        Visibility(window=64, global_tokens=2, key_mask=torch.arange(402) < torch.tensor([[402], [150]])),
        Visibility(window=3, global_tokens=2, grid=(20, 20), position_bias=Alibi(PLAIN)),
    ],
    ids=["band", "causal", "padded", "grid"],
)
def test_a_tiled_window_matches_the_explicit_one(visibility):
    inputs = torch.randn(3, 2, 4, 402, 4, requires_grad=True)
    outputs = [attend(*inputs, visibility, backend=backend)[0] for backend in ("fused", "explicit")]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in outputs))


def test_a_windows_work_grows_in_proportion_to_length():
    def work(length):
        x = torch.randn(1, 1, length, 4)
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            attend(x, x, x, Visibility(window=32, global_tokens=1))
        return counter.get_total_flops()

    assert work(10_000) / work(1000) == pytest.approx(10, rel=0.1)


def test_positions_are_worked_out_in_fp32_under_bf16_true():
    config, offsets = replace(PLAIN, width=24, heads=12), torch.arange(-1024, 0)[None, :, None]

    def positions():
        x = torch.ones(1, 1, 1024, 8, dtype=torch.bfloat16)
        return (
            Rotary(config).rotate(x, Visibility(), 0),
            AbsolutePositions(config, (1024,)).table.bfloat16(),
            Alibi(config).to(torch.get_default_dtype())(offsets, True),
            LearnedBias(config).bucket(offsets, True),
        )

    torch.set_default_dtype(torch.bfloat16)
    try:
        found = positions()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(found, positions(), rtol=0, atol=0)
    assert len(found[0][0, 0].unique(dim=0)) == 1024


@pytest.mark.parametrize(("start", "tokens"), [(0, 37), (36, 1), (700, 3)])
def test_rotary_table_from_inference_serves_training_bit_for_bit(start, tokens):
    x = torch.randn(1, 1, tokens, 14, requires_grad=True)
    with torch.inference_mode():
        Rotary(PLAIN).rotate(x, Visibility(), start)
    angles = torch.arange(start, start + tokens)[:, None] * 10_000 ** (-torch.arange(7) / 7)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    expected = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    assert torch.equal(Rotary(PLAIN).rotate(x, Visibility(), start), expected)
