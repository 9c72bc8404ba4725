"""Mixers and their options against transformers' layers and flash-linear-attention's naive forms, on our weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from tests.core.test_mixers import CAUSAL, outputs_and_gradients, unit
from tests.support.no_gpu import import_library
from tests.support.tiny import scrambled
from triptych.core import CoreConfig
from triptych.core.mixers import build_mixer

CORE = CoreConfig(width=32, heads=4, bias=False)
SHAPE = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 8, "vocab_size": 8}
TOKENS = 75


def ours(**settings):
    return scrambled(build_mixer(replace(CORE, **settings), "decoder", 1), 0.1)


def assert_same(mixer, layer, weights, **context):
    def theirs(x):
        output = torch.func.functional_call(layer.eval(), weights, (x,), context)
        return output[0] if isinstance(output, tuple) else output

    assert weights.keys() == dict(layer.named_parameters()).keys()
    assert_same_function(mixer, theirs)


def assert_same_attention(mixer, config, weights):
    config._attn_implementation = "eager"
    model = transformers.AutoModel.from_config(config)
    rotations = model.rotary_emb(torch.zeros(()), torch.arange(TOKENS)[None])
    mask = torch.full((1, 1, TOKENS, TOKENS), -torch.inf).triu(1)
    assert_same(mixer, model.layers[1].self_attn, weights, position_embeddings=rotations, attention_mask=mask)


def projections(mixer):
    return {f"{name[0]}_proj.weight": getattr(mixer, name).weight for name in ("query", "key", "value", "output")}


def test_mamba2():
    mixer = ours(mixer="mamba2", mixer_args={"state_size": 6})
    shape = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 6, "n_groups": 1, "chunk_size": 16}
    weights = {
        "in_proj.weight": torch.cat([mixer.swish.weight, mixer.input.weight, mixer.time_step.weight]),
        "conv1d.weight": mixer.convolution.weight[:, None],
        "conv1d.bias": mixer.convolution.bias,
        "A_log": mixer.decay.log_rate,
        "dt_bias": mixer.decay.step_bias,
        "D": mixer.step.skip,
        "norm.weight": mixer.norm.weight,
        "out_proj.weight": mixer.output.weight,
    }
    assert_same(mixer, Mamba2Mixer(transformers.Mamba2Config(**shape), 0), weights)


def test_gated_delta_is_qwen3_nexts():
    def by_head(*layers):
        return torch.cat([layer.weight.unflatten(0, (4, -1)) for layer in layers], dim=1).flatten(0, 1)

    mixer = ours(mixer="gated_delta")
    shape = {
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    weights = {
        "in_proj_qkvz.weight": by_head(mixer.query, mixer.key, mixer.value, mixer.swish),
        "in_proj_ba.weight": by_head(mixer.beta, mixer.time_step),
        "conv1d.weight": mixer.convolution.weight[:, None],
        "A_log": mixer.decay.log_rate,
        "dt_bias": mixer.decay.step_bias,
        "norm.weight": mixer.norm.weight,
        "out_proj.weight": mixer.output.weight,
    }
    assert_same(mixer, Qwen3NextGatedDeltaNet(transformers.Qwen3NextConfig(**SHAPE, **shape), 0), weights)


def assert_same_function(mixer, theirs):
    x = torch.randn(2, TOKENS, 32)
    found, wanted = (outputs_and_gradients(mixer, function, x) for function in (lambda x: mixer(x, CAUSAL), theirs))
    assert_close(found, wanted, atol=1e-4, rtol=0)


def convolved_heads(mixer, layers, x):
    """Gives each layer's (batch, tokens, heads, width) output, after torch's own convolution and SiLU."""
    joined, weight = torch.cat([layer(x) for layer in layers], dim=-1), mixer.convolution.weight[:, None]
    convolved = F.conv1d(F.pad(joined.mT, (3, 0)), weight, groups=len(weight)).mT
    return F.silu(convolved).unflatten(-1, (len(layers), 4, 8)).unbind(2)


def test_kda_is_flash_linear_attentions():
    import_library()
    from fla.ops.kda.gate import naive_kda_gate
    from fla.ops.kda.naive import naive_recurrent_kda

    def theirs(x):
        query, key, value = convolved_heads(mixer, [mixer.query, mixer.key, mixer.value], x)
        gate = naive_kda_gate(mixer.time_step(x).unflatten(-1, (4, 8)), mixer.decay.log_rate, mixer.decay.step_bias)
        heads, _ = naive_recurrent_kda(unit(query), unit(key), value, gate, mixer.beta(x).sigmoid())
        return mixer.output(mixer.norm(heads).flatten(2) * mixer.output_gate(x).sigmoid())

    mixer = ours(mixer="kda")
    assert_same_function(mixer, theirs)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_delta_product_is_flash_linear_attentions(steps):
    import_library()
    from fla.ops.gated_delta_product.naive import naive_recurrent_gated_delta_product as naive

    def theirs(x):
        query, *written = convolved_heads(mixer, [mixer.query, mixer.key, mixer.value, *mixer.later_steps], x)
        key, value = (torch.stack(written[first::2], dim=2).flatten(1, 2) for first in (0, 1))
        beta = 2 * mixer.beta(x).sigmoid().unflatten(-1, (4, steps)).mT.flatten(1, 2)
        heads, _ = naive(unit(query), unit(key), value, None, beta, 8**-0.5, num_householder=steps)
        return mixer.output(mixer.norm(heads).flatten(2))

    mixer = ours(mixer="delta_product", mixer_args={"householder_steps": steps})
    assert_same_function(mixer, theirs)


def test_latent_is_deepseek_v3s():
    mixer = ours(mixer="latent", positions="rotary", mixer_args={"latent_width": 12})
    shape = {
        "kv_lora_rank": 12,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "num_key_value_heads": 4,
    }
    weights = {
        "q_proj.weight": mixer.query.weight,
        "kv_a_proj_with_mqa.weight": mixer.compress.weight,
        "kv_a_layernorm.weight": mixer.norm.weight,
        "kv_b_proj.weight": mixer.expand.weight,
        "o_proj.weight": mixer.output.weight,
    }
    config = transformers.DeepseekV3Config(**SHAPE, **shape, q_lora_rank=None, rope_interleave=False)
    assert_same_attention(mixer, config, weights)


@pytest.mark.parametrize("key_value_heads", [2, 4])
def test_differential_is_diffllamas(key_value_heads):
    mixer = ours(mixer="differential", positions="rotary", key_value_heads=key_value_heads)
    lambdas = {f"lambda_{name}{i + 1}": mixer.step.lambdas[j, i] for i in range(2) for j, name in enumerate("qk")}
    config = transformers.DiffLlamaConfig(**SHAPE, num_key_value_heads=key_value_heads)
    assert_same_attention(mixer, config, projections(mixer) | lambdas)


def test_sinks_and_yarn_are_gpt_osss():
    mixer = ours(attention_sinks=True, positions="rotary", rotary_base=50, yarn_factor=4, yarn_length=256)
    yarn = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 256}
    shape = {"head_dim": 8, "num_key_value_heads": 4, "num_local_experts": 4, "max_position_embeddings": 1024}
    config = transformers.GptOssConfig(**SHAPE, **shape, attention_bias=False, rope_parameters=yarn)
    assert_same_attention(mixer, config, projections(mixer) | {"sinks": mixer.step.sinks})


def test_the_soft_cap_is_gemma_2s():
    mixer = ours(score_cap=1.5, positions="rotary")
    shape = {"head_dim": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 8}
    config = transformers.Gemma2Config(**SHAPE, **shape, attn_logit_softcapping=1.5)
    assert_same_attention(mixer, config, projections(mixer))
