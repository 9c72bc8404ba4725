import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.tiny import scrambled
from triptych import InputError
from triptych.core import CoreConfig, KeyValueCache, Stack, Visibility, capture_attention
from triptych.core.positions import AbsolutePositions

SMALL = CoreConfig(width=8, heads=2, layers=2, feedforward=12)
CONFIGS = st.builds(
    replace,
    st.just(SMALL),
    positions=st.sampled_from(["none", "rotary", "alibi", "relative"]),
    key_value_heads=st.sampled_from([None, 1]),
    qk_norm=st.booleans(),
    window=st.sampled_from([None, 1, 3]),
    gated_output=st.booleans(),
    norm=st.sampled_from(["layer", "rms"]),
    norm_placement=st.sampled_from(["pre", "post"]),
    activation=st.sampled_from(["relu", "gelu", "gelu_tanh", "swiglu", "geglu"]),
    attention_width=st.sampled_from([None, 16]),
    layer_scale=st.sampled_from([None, 0.5]),
    stochastic_depth=st.sampled_from([0, 0.5]),
    backend=st.sampled_from(["auto", "fused", "explicit"]),
    bias=st.booleans(),
)
CAUSAL = Visibility(causal=True)


def copy_attention(ours, theirs):
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key.bias, ours.value.bias])
    theirs.out_proj = ours.output


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_a_decoder_matches_torch(placement):
    ours = scrambled(Stack(replace(SMALL, norm_placement=placement), cross=True))
    layer = torch.nn.TransformerDecoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=placement == "pre")
    theirs = torch.nn.TransformerDecoder(layer, 2, ours.norm if placement == "pre" else None)
    for block, layer in zip(ours.blocks, theirs.layers, strict=True):
        copy_attention(block.self_attention.sublayer, layer.self_attn)
        copy_attention(block.cross_attention.sublayer, layer.multihead_attn)
        layer.linear1, layer.linear2 = block.feedforward.sublayer.input, block.feedforward.sublayer.output
        layer.norm1, layer.norm2, layer.norm3 = (
            branch.norm for branch in (block.self_attention, block.cross_attention, block.feedforward)
        )
    x, memory = torch.randn(2, 4, 8), torch.randn(2, 6, 8)
    expected = theirs(x, memory, tgt_mask=torch.ones(4, 4, dtype=torch.bool).triu(1))
    assert_close(ours(x, CAUSAL, memory), expected)


@given(CONFIGS, st.sampled_from([Visibility(), CAUSAL, Visibility(grid=(2, 3), global_tokens=2)]))
def test_fused_matches_explicit_in_output_and_gradients(config, visibility):
    fused, explicit = (Stack(replace(config, backend=backend), cross=True).eval() for backend in ("fused", "explicit"))
    explicit.load_state_dict(scrambled(fused).state_dict())
    x, memory = torch.randn(2, 8, 8), torch.randn(2, 3, 8)
    outputs = [stack(x, visibility, memory) for stack in (fused, explicit)]
    gradients = [
        torch.autograd.grad(y.sin().sum(), list(s.parameters()))
        for y, s in zip(outputs, (fused, explicit), strict=True)
    ]
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@given(CONFIGS, st.integers(1, 5))
def test_a_later_token_leaves_earlier_outputs_as_they_were(config, position):
    stack, x = scrambled(Stack(config)), torch.randn(2, 6, 8)
    changed = x.index_add(1, torch.tensor([position]), torch.randn(2, 1, 8))
    before, after = stack(x, CAUSAL), stack(changed, CAUSAL)
    assert_close(after[:, :position], before[:, :position])
    assert not torch.allclose(after[:, position], before[:, position])


@given(CONFIGS, st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_a_padded_batch_matches_each_example_alone(config, lengths):
    stack, x = scrambled(Stack(config)), torch.randn(len(lengths), 6, 8)
    together = stack(x, Visibility(torch.arange(6) < torch.tensor(lengths)[:, None]))
    for row, length in enumerate(lengths):
        assert_close(together[row, :length], stack(x[None, row, :length])[0], atol=1e-4, rtol=1e-4)


@given(CONFIGS, st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_cached_decoding_matches_full_forward(config, chunks):
    stack, cache = scrambled(Stack(config, cross=True)), KeyValueCache()
    x, memory = torch.randn(2, sum(chunks), 8), torch.randn(2, 4, 8)
    real = Visibility(torch.arange(4) < torch.tensor([[2], [4]]))
    steps = [stack(chunk, CAUSAL, memory, real, cache) for chunk in x.split(chunks, dim=1)]
    assert_close(torch.cat(steps, dim=1), stack(x, CAUSAL, memory, real), atol=1e-4, rtol=1e-4)


@given(CONFIGS)
def test_leading_outputs_alone_match_those_of_a_whole_pass(config):
    stack, x = scrambled(Stack(config)), torch.randn(2, 6, 8)
    assert_close(stack(x, keep_first_tokens=2), stack(x)[:, :2], atol=1e-4, rtol=1e-4)


@given(CONFIGS)
def test_rows_that_share_a_cached_memory_match_rows_with_a_copy_each(config):
    stack, x, memory = scrambled(Stack(config, cross=True)), torch.randn(6, 2, 8), torch.randn(2, 4, 8)
    real = torch.arange(4) < torch.tensor([[2], [4]])
    expected = stack(x, CAUSAL, memory.repeat_interleave(3, 0), Visibility(real.repeat_interleave(3, 0)))
    assert_close(stack(x, CAUSAL, memory, Visibility(real), KeyValueCache()), expected, atol=1e-4, rtol=1e-4)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("length", "settings", "is_linear"),
    [
        (8192, {"positions": "rotary", "key_value_heads": 1, "qk_norm": True}, True),
        (8192, {"positions": "alibi", "window": 8}, True),
        (512, {"positions": "alibi"}, False),
        (512, {"positions": "relative"}, False),
        (512, {"attention_dropout": 0.1}, False),
        (512, {"backend": "explicit"}, False),
    ],
)
def test_only_the_documented_options_hold_every_score(length, settings, is_linear):
    stack, x = Stack(replace(SMALL, layers=1, **settings)), torch.randn(1, length, 8)
    for visibility in (CAUSAL, Visibility(torch.arange(length)[None] < length - 9)):
        with LargestTensor() as largest:
            stack(x, visibility).sum().backward()
        assert (largest.size <= 12 * length) == is_linear


def test_capture_gives_weights_and_leaves_the_output_unchanged():
    stack, x = scrambled(Stack(SMALL)), torch.randn(1, 5, 8)
    with capture_attention(stack) as captured:
        output = stack(x, CAUSAL)
    assert_close(output, stack(x, CAUSAL))
    assert len(captured) == 2
    for (weights,) in captured.values():
        assert_close(weights.sum(-1), torch.ones(1, 2, 5))
        assert weights.triu(1).eq(0).all()


def test_sinusoids_follow_the_paper_and_move_with_the_module():
    positions = AbsolutePositions(SMALL, (20,))
    angles = [[p / 10000 ** (2 * (i // 2) / 8) for i in range(8)] for p in range(3, 20)]
    expected = [[math.cos(a) if i % 2 else math.sin(a) for i, a in enumerate(row)] for row in angles]
    assert_close(positions(torch.zeros(1, 17, 8), start=3)[0], torch.tensor(expected))
    assert positions.to("meta").table.is_meta


def test_heads_must_divide_the_width():
    with pytest.raises(InputError, match=r"heads \(3\) must divide model.core.width \(8\)"):
        CoreConfig(width=8, heads=3)
