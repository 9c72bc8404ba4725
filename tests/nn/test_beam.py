import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from triptych.core.kernels.fused import plain_forms
from triptych.nn.beam import SearchConfig, beam_search
from triptych.nn.extensions import best_extensions
from triptych.nn.tokens import OWN_CONTROL

END, WORDS = OWN_CONTROL.end, [3, 4, 5]
SEEDS = st.lists(st.integers(0, 999), min_size=1, max_size=3)


def next_log_probs(sentence, prefix):
    """A model that depends on the whole prefix, so that a mixed-up row shows."""
    logits = 2 * torch.randn(6, generator=torch.Generator().manual_seed(hash((sentence, *prefix)) % 2**31))
    logits[:END] = -torch.inf
    return logits.log_softmax(0)


class Stepper:
    def __init__(self, sentences):
        self.rows = [(sentence, ()) for sentence in sentences]

    def step(self, tokens):
        self.rows = [(s, (*prefix, token)) for (s, prefix), token in zip(self.rows, tokens.tolist(), strict=True)]
        return torch.stack([next_log_probs(sentence, prefix[1:]) for sentence, prefix in self.rows])

    def select(self, rows):
        self.rows = [self.rows[row] for row in rows.flatten()]


def search(sentences, limits, **options):
    return beam_search(Stepper(sentences), limits, SearchConfig(**options), torch.device("cpu"))


def exhaustive(sentence, limit, penalty):
    ended = [(*words, END) for length in range(limit) for words in itertools.product(WORDS, repeat=length)]
    scored = [
        (sum(next_log_probs(sentence, tokens[:i])[token] for i, token in enumerate(tokens)), tokens)
        for tokens in [*ended, *itertools.product(WORDS, repeat=limit)]
    ]
    return sorted(((float(s) / len(t) ** penalty, [x for x in t if x != END]) for s, t in scored), reverse=True)


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([0, 0.6, 1, 2]))
def test_a_wide_beam_matches_exhaustive_search(sentence, limit, penalty):
    (found,) = search([sentence], [limit], beam_size=64, length_penalty=penalty)
    scores, tokens = zip(*exhaustive(sentence, limit, penalty), strict=True)
    assert [h.tokens for h in found] == list(tokens)
    assert [h.score for h in found] == pytest.approx(scores, abs=1e-5)


@given(st.integers(0, 999), st.sampled_from([0, 1, 2]))
def test_a_beam_of_one_is_greedy(sentence, penalty):
    tokens = []
    while len(tokens) < 8 and (token := int(next_log_probs(sentence, tokens).argmax())) != END:
        tokens.append(token)
    assert search([sentence], [8], beam_size=1, length_penalty=penalty)[0][0].tokens == tokens


@given(SEEDS, st.integers(1, 4))
def test_the_batch_never_changes_a_result(sentences, beam_size):
    limits = [2 + sentence % 6 for sentence in sentences]
    alone = [search([s], [limit], beam_size=beam_size)[0] for s, limit in zip(sentences, limits, strict=True)]
    assert search(sentences, limits, beam_size=beam_size) == alone


@pytest.mark.parametrize("vocabulary", [3, 64, 65, 130, 1000])
def test_searching_blocks_finds_what_sorting_everything_does(vocabulary):
    table = torch.randn(vocabulary, vocabulary)  # A token's successor depends on that token alone.
    table[:, END], table[OWN_CONTROL.start, -1 if vocabulary > 3 else 0] = -torch.inf, 9
    bigrams = SimpleNamespace(step=lambda tokens: table[tokens], select=lambda rows: None)
    found = beam_search(bigrams, [2] * 4, SearchConfig(beam_size=4, length_penalty=0), torch.device("cpu"))
    scores, firsts = table[OWN_CONTROL.start].topk(min(4, vocabulary))
    best, places = (scores[:, None] + table[firsts]).flatten().topk(4)
    tokens = [[int(firsts[place // vocabulary]), place % vocabulary] for place in places.tolist()]
    assert found == [list(zip(best.tolist(), tokens, strict=True))] * 4


@pytest.mark.parametrize("form", [nullcontext, plain_forms])
@pytest.mark.parametrize("vocabulary", [2, 16, 65, 1000])
def test_the_best_extensions_are_the_top_of_all_totals_with_a_nan_first(form, vocabulary):
    scores, log_probs = torch.randn(4, 3), torch.randn(12, vocabulary)
    scores[0, 0], log_probs[4, -1], log_probs[6:9, 1:], log_probs[9:] = -torch.inf, torch.nan, -torch.inf, -torch.inf
    totals = scores.view(12, 1) + log_probs
    with form():
        best, rows, tokens = best_extensions(scores, log_probs, 8)
    for expected in (totals.view(4, -1).topk(min(8, 3 * vocabulary)).values, totals[rows, tokens]):
        torch.testing.assert_close(best, expected, atol=0, rtol=0, equal_nan=True)
    assert (rows // 3 == torch.arange(4)[:, None]).all()


@pytest.mark.parametrize("size", [1, 2])
def test_blocking_removes_exactly_the_hypotheses_that_repeat_an_ngram(size):
    def repeats(tokens):
        ngrams = [tuple(tokens[i : i + size]) for i in range(len(tokens) - size + 1)]
        return len(set(ngrams)) < len(ngrams)

    (found,) = search([7], [4], beam_size=200, no_repeat_ngram=size)
    assert [h.tokens for h in found] == [tokens for _, tokens in exhaustive(7, 4, 1) if not repeats(tokens)]
