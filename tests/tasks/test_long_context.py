import json
import re

import pytest
import torch
import transformers as hf
from PIL import Image

from tests.support import published as publishing
from tests.support import tiny
from tests.support.commands import ROOT, refusal, triptych
from triptych import load
from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.evaluation.passkey import Haystacks
from triptych.tasks.language_model import SPEC
from triptych.tasks.language_model.model import LanguageModel, LanguageModelConfig, LanguageModelDescription
from triptych.tasks.language_model.predictor import LanguagePredictor

TRAINED = 16


def model_with(max_length=TRAINED, **core):
    tokenizer, config = Tokenizer.of_units(), LanguageModelConfig(core=CoreConfig(width=8, heads=2, layers=2, **core))
    description = LanguageModelDescription(vocabulary_size=len(tokenizer), max_length=max_length, text_columns=[])
    torch.manual_seed(0)
    return LanguagePredictor(SPEC, tiny.scrambled(LanguageModel(config, description)), config, description, tokenizer)


@pytest.mark.parametrize(
    ("core", "options", "read"),
    [
        ({"mixer": "linear", "positions": "sinusoidal"}, {}, None),
        ({"mixer": "gated_delta", "positions": "rotary"}, {}, None),
        ({"mixer": f"{ROOT}/examples/retention.py:Retention", "positions": "rotary"}, {}, None),
        ({"positions": "alibi"}, {}, None),
        ({"positions": "rotary", "window": 12}, {}, None),
        ({"positions": "alibi"}, {"max_context": 30}, 30),
        ({"positions": "rotary"}, {"max_context": 1000}, None),
        ({"positions": "rotary"}, {}, TRAINED),
        ({"mixer": ["linear", "softmax"], "positions": "sinusoidal"}, {}, TRAINED),
        ({"mixer": "linear", "positions": "learned"}, {}, TRAINED),
    ],
)
@torch.no_grad()
def test_a_prompt_is_read_as_far_as_the_positions_allow(core, options, read, caplog):
    model, prompt = model_with(**core), tiny.counting(4)
    (found,) = model([prompt], max_new_tokens=1, **options)
    ids = torch.tensor(model.tokenizer.encode([prompt]))
    longer = model if core["positions"] == "learned" else model_with(ids.shape[1], **core)
    expected = longer.network(ids[:, -(read or 0) :])[0, -1].log_softmax(0).max()
    assert ids.shape[1] > 4 * TRAINED
    assert found["score"] == pytest.approx(expected.item(), abs=1e-5)
    assert (f"reads its last {read} tokens" in caplog.text) if read else not caplog.text


@torch.no_grad()
def test_a_very_long_prompt_and_its_continuation_match_whole_passes():
    model, prompt = model_with(mixer="linear", positions="none"), tiny.counting(220)
    ids, scores = model.tokenizer.encode([prompt])[0], []
    assert len(ids) > 4096
    for _ in range(3):
        score, token = model.network(torch.tensor([ids]))[0, -1].log_softmax(0).max(0)
        ids, scores = [*ids, int(token)], [*scores, score.item()]
    assert model([prompt], max_new_tokens=3)[0]["score"] == pytest.approx(sum(scores) / 3, abs=1e-4)


def test_learned_positions_refuse_a_longer_context(published):
    assert "learned positions for only 48" in refusal("predict", published("gpt2"), "--max_context=49", stdin="one")
    assert "--lengths is 999, but" in refusal("passkey", published("gpt2"), "--lengths=999")


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_haystack_has_its_length_and_hides_the_answer_at_its_depth(depth):
    model = model_with()
    for context, answer in (haystacks := Haystacks(model, samples=3, seed=0)).pairs(900, depth):
        text, key = model.tokenizer.decode([context, answer])
        assert len(context) + len(answer) == 900
        assert re.findall(r" \d+", text) == [key, key]
        assert text.endswith("The pass key is")
        filler_before = text.index(" The pass key is") - len(haystacks.opening)
        assert filler_before == round(depth * (900 - haystacks.shortest))


@torch.no_grad()
def test_the_passkey_test_scores_as_transformers_does(published, tmp_path):
    folder, picture = published("llama"), tmp_path / "passkey.png"
    flags = "--lengths=200,150", "--depths=0,1", "--samples=2", "--picture", picture
    (report,) = triptych("passkey", folder, *flags, "--json").objects
    theirs, haystacks = publishing.reference(folder), Haystacks(load(folder), 2, 0)
    assert (report["lengths"], report["trained_length"]) == ([150, 200], 48)
    for depth, row in zip(report["depths"], report["loss"], strict=True):
        for length, found in zip(report["lengths"], row, strict=True):
            losses = []
            for context, answer in haystacks.pairs(length, depth):
                assert context[0] == hf.AutoTokenizer.from_pretrained(folder).bos_token_id
                labels = torch.tensor([[-100] * len(context) + answer])
                losses.append(theirs(torch.tensor([context + answer]), labels=labels).loss.item() * len(answer))
            assert found == pytest.approx(sum(losses) / 2, rel=1e-4)
    assert Image.open(picture).width > 500
    assert "0% (" in triptych("passkey", folder, *flags).out


def test_a_model_that_copies_from_nearby_finds_only_the_late_keys(monkeypatch, tmp_path):
    def copying(self, tokens, head):
        """Predicts what followed the last 13 tokens when they last occurred, if that was within 150 tokens."""
        features = torch.zeros(*tokens.shape, 259)
        for row, text in enumerate(map(bytes, (tokens - 3).clamp(min=0).tolist())):
            for end in range(13, len(text) + 1):
                if (found := text.rfind(text[end - 13 : end], max(0, end - 150), end - 1)) >= 0:
                    features[row, end - 1, text[found + 13] + 3] = 20
        return head(features, torch.eye(259))

    model_with(positions="alibi").save(tmp_path / "model")
    monkeypatch.setattr(LanguageModel, "forward", copying)
    monkeypatch.chdir(tmp_path)
    found = json.loads(triptych("passkey", "model", "--lengths=140,400", "--depths=0,1", "--samples=3", "--json").out)
    assert found["accuracy"] == [[1, 0], [1, 1]]


def test_the_passkey_test_refuses_what_it_cannot_do(trained):
    assert "is for a language model" in refusal("passkey", trained("documents"))
    assert "takes at least" in refusal("passkey", trained("language_model"), "--lengths=5")
    assert "--depths takes shares" in refusal("passkey", trained("language_model"), "--depths=50")
