"""How the mixers' gates start, in the model that a run builds."""

import math

import pytest
import torch
from torch.testing import assert_close

from triptych.core import CoreConfig, Stack, Visibility

GATES = {
    "gla": ["forget.0", "forget.1"],
    "mamba2": ["time_step"],
    "delta": ["beta"],
    "gated_delta": ["time_step", "beta"],
    "kda": ["time_step.0", "time_step.1", "beta"],
    "delta_product": ["beta"],
    "forgetting": ["forget"],
}


def first_mixer(name, **settings):
    return Stack(CoreConfig(mixer=name, layers=1, **settings), decoder=True).blocks[0].self_attention.sublayer


def half_lives(mixer, x):
    """Reads the (heads, channels) half-lives in tokens from what the mixer hands its step."""
    calls = []
    mixer.step.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    with torch.no_grad():
        mixer(x, Visibility(causal=True))
    ((_, _, _, visibility, *gates),) = calls
    places = torch.arange(x.shape[1])
    log_decay = gates[0] if gates else visibility.score_bias(places, places).diagonal(-1, 2, 3)[..., None]
    return math.log(0.5) / log_decay.mean((0, 2))


@pytest.mark.parametrize("heads", [1, 2, 8])
@pytest.mark.parametrize("name", ["gla", "mamba2", "gated_delta", "forgetting"])
def test_the_first_head_starts_slow_and_the_others_ever_faster(name, heads):
    found = half_lives(first_mixer(name, width=32, heads=heads), torch.randn(4, 64, 32))
    wanted = 693 / 1600 ** (torch.arange(heads) / heads)
    assert_close(found, wanted[:, None].expand_as(found), rtol=0.1, atol=0)


def test_kda_starts_with_slow_and_fast_channels_in_every_head():
    found = half_lives(first_mixer("kda", width=32, heads=2), torch.randn(4, 64, 32))
    assert_close(found, torch.tensor([[693], [693 / 4]]) / 100 ** (torch.arange(16) / 16), rtol=0.1, atol=0)


@pytest.mark.parametrize("name", GATES)
def test_a_stack_leaves_the_gate_projections_small(name):
    mixer = first_mixer(name, width=128, heads=8)
    for gate in GATES[name]:
        assert mixer.get_submodule(gate).weight.std().item() == pytest.approx(0.02, rel=0.1)
