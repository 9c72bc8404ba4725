from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import ROOT
from triptych.core import CoreConfig, attend
from triptych.core.multihead import SoftmaxAttention
from triptych.testing import check_attention

EVERYTHING = CoreConfig(width=32, heads=4, window=4, positions="alibi")


def forgetting(**ignored):
    class Forgetful(SoftmaxAttention):
        def forward(self, query, key, value, visibility):
            return attend(query, key, value, replace(visibility, **ignored))

    return Forgetful


class TopLeftCausal(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        if visibility.causal:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attend(query, key, value, visibility)


class Textbook(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        return (query @ key.mT + visibility.as_scores(query, key)).softmax(-1) @ value


class SlowLeak(SoftmaxAttention):
    """Its leak starts at zero, and would open in training."""

    def __init__(self, core):
        super().__init__(core)
        self.mix = torch.nn.Parameter(torch.zeros(()))

    def forward(self, query, key, value, visibility):
        leak = self.mix * value.mean(2, keepdim=True) if visibility.causal else 0
        return attend(query, key, value, visibility)[0] + leak


@pytest.mark.parametrize("attention", [SoftmaxAttention, f"{ROOT}/examples/sink_attention.py:SinkAttention"])
def test_sound_attention_passes(attention):
    assert check_attention(attention, core=EVERYTHING) is None


@pytest.mark.parametrize(
    ("attention", "broken"),
    [
        (forgetting(causal=False), ["causality"]),
        (SlowLeak, ["causality"]),
        (forgetting(key_mask=None), ["padding invariance", "empty rows"]),
        (TopLeftCausal, ["cached decoding"]),
        (Textbook, ["empty rows"]),
        (forgetting(window=None), ["window"]),
        (forgetting(position_bias=None), ["position bias"]),
    ],
)
def test_it_names_exactly_the_invariants_that_break(attention, broken):
    with pytest.raises(AssertionError) as error:
        check_attention(attention, core=EVERYTHING)
    assert [line[2:].split(":")[0] for line in str(error.value).splitlines()[1:]] == broken


def test_an_encoder_need_not_be_causal():
    assert check_attention(forgetting(causal=False), kinds=["encoder"]) is None


def test_a_mistyped_kind_never_passes_for_want_of_checks():
    with pytest.raises(AssertionError, match="padding"):
        check_attention(forgetting(key_mask=None), kinds="encoder")
    with pytest.raises(ValueError, match="encodr"):
        check_attention(SoftmaxAttention, kinds=["encodr"])
