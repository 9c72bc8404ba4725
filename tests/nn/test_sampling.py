import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support import tiny
from triptych.core import CoreConfig
from triptych.nn.sampling import SamplingConfig, continue_prompts, next_token_probabilities
from triptych.tasks.language_model.model import (
    LanguageModel,
    LanguageModelConfig,
    LanguageModelDescription,
    LanguageModelStepper,
)

LENGTH, END, CPU = 12, 2, torch.device("cpu")
PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [4], [9, 3, 3], [5] * LENGTH]


def model_with(**core):
    description = LanguageModelDescription(vocabulary_size=30, max_length=LENGTH, text_columns=[])
    return tiny.scrambled(LanguageModel(LanguageModelConfig(core=CoreConfig(width=8, heads=2, **core)), description))


@torch.no_grad()
def continued(model, prompts, numbers, **options):
    stepper = LanguageModelStepper(model, LENGTH)
    return continue_prompts(stepper, prompts, numbers, SamplingConfig(**options), END, CPU)


@given(st.sampled_from([0.3, 1.0, 2.0]), st.sampled_from([None, 1, 5, 99]), st.sampled_from([None, 0.01, 0.6, 1.0]))
def test_the_distribution_matches_transformers(temperature, top_k, top_p):
    expected = log_probs = torch.randn(3, 20, generator=torch.Generator().manual_seed(1)).log_softmax(-1)
    warpers = [
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or 20),
        hf.TopPLogitsWarper(top_p or 1),
    ]
    for warper in warpers:
        expected = warper(None, expected)
    config = SamplingConfig(temperature=temperature, top_k=top_k, top_p=top_p)
    assert_close(next_token_probabilities(log_probs, config), expected.softmax(-1))


def test_draws_follow_that_distribution():
    model, count = model_with(), 4000
    drawn = continued(model, [[4, 5]] * count, range(count), max_new_tokens=1, top_k=4, seed=0)
    shares = torch.tensor([(h.tokens or [END])[0] for h in drawn]).bincount(minlength=30) / count
    expected = next_token_probabilities(model(torch.tensor([[4, 5]]))[:, -1].detach(), SamplingConfig(top_k=4))[0]
    assert_close(shares, expected, atol=0.025, rtol=0)
    assert torch.equal(shares > 0, expected > 0)


@pytest.mark.parametrize("core", [{"positions": "learned"}, {"positions": "rotary", "window": 3, "key_value_heads": 1}])
def test_cached_greedy_matches_full_passes_even_past_the_models_length(core):
    model = model_with(**core)
    for prompt, found in zip(PROMPTS, continued(model, PROMPTS, range(4), max_new_tokens=20), strict=True):
        context, tokens, scores = list(prompt), [], []
        while len(tokens) < 20 and END not in tokens:
            context = context[-LENGTH // 2 :] if len(context) > LENGTH else context
            score, token = model(torch.tensor([context]))[0, -1].log_softmax(0).max(0)
            context, tokens, scores = [*context, int(token)], [*tokens, int(token)], [*scores, score.item()]
        assert found.tokens == [token for token in tokens if token != END]
        assert found.score == pytest.approx(sum(scores) / len(scores), abs=1e-5)


def test_a_seed_decides_the_draws_whatever_the_batch():
    def tokens(rows, seed):
        return [h.tokens for h in continued(model, [PROMPTS[i] for i in rows], rows, temperature=3, seed=seed)]

    model = model_with()
    together = tokens(range(4), seed=1)
    assert together == [tokens([row], seed=1)[0] for row in range(4)] != tokens(range(4), seed=2)
    assert len(set(map(len, together))) > 1, "Some rows must end early for this to show anything."
