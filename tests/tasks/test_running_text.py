"""A document has the tokens that its tokenizer gives the whole text, wherever it was cut."""

import json
import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tests.support.commands import triptych
from triptych import build
from triptych.data import running_text
from triptych.data.tokenizer import Tokenizer

QWEN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
STEPS = {
    "a mark at the start": (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
    "a prefix": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        pre_tokenizers.Split("▁", "merged_with_next"),
    ),
    "a stop with its line break": (None, pre_tokenizers.Split(tokenizers.Regex(QWEN), "isolated")),
}


def document(seed):
    draw = random.Random(seed)
    words = ("".join(draw.choices("abcde", k=draw.randint(1, 6))) for _ in range(2500))
    return "".join(word + draw.choice([" ", " ", " ", ", ", ".\n"]) for word in words).strip()


@pytest.fixture(params=STEPS)
def case(request, tmp_path, monkeypatch):
    """Gives the settings of a run, and the tokens of each split's documents."""
    monkeypatch.setattr(running_text, "_STRETCH", 2500)
    texts = {"train": [document(0), document(1)], "validation": [document(2)], "test": [document(3)]}
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = STEPS[request.param]
    backend.train_from_iterator(texts["train"], trainers.BpeTrainer(vocab_size=100, special_tokens=["</s>"]))
    backend.save(str(tmp_path / "own.json"))
    (folder := tmp_path / "data").mkdir()
    for split, own in texts.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in own))
    settings = {"data.path": str(folder), "data.tokenizer": str(tmp_path / "own.json")}
    return settings, {split: [backend.encode(text).ids for text in own] for split, own in texts.items()}


def tokens_of(data):
    return [token for window in data.windows.take(range(len(data.windows.lengths))) for token in window[1:].tolist()]


def test_each_split_has_the_tokens_of_its_whole_documents(configs, case):
    settings, ids = case
    expected = [*ids["train"][0], 0, *ids["train"][1], *ids["validation"][0], *ids["test"][0]]
    assert tokens_of(build(configs["language_model"], settings)[1]) == expected
    assert len(tokens_of(build(configs["language_model"], settings | {"data.rules": 2})[1])) > len(expected)


def test_so_has_a_text_that_is_evaluated(configs, case, tmp_path):
    settings, ids = case
    flags = [f"--{key}={value}" for key, value in settings.items()]
    triptych("train", "-c", configs["language_model"], *flags, "--trainer.max_steps=1", "--run_dir", tmp_path / "run")
    (found,) = triptych("evaluate", tmp_path / "run", "--data.path", tmp_path / "data" / "test.jsonl", "--json").objects
    assert (found["data"]["tokens"], found["data"]["bytes"]) == (len(ids["test"][0]), len(document(3)))


def test_no_character_is_lost_where_a_token_spans_the_cut(monkeypatch):
    monkeypatch.setattr(running_text, "_STRETCH", 50)
    text = "".join(random.Random(0).choices("acgt", k=3000))
    tokenizer = Tokenizer.train([text], 400)
    parts = list(running_text.stretches((text[start : start + 37], not start) for start in range(0, len(text), 37)))
    ids = [token for own in running_text.encode_stretches(tokenizer.encode, parts) for token in own]
    assert len(parts) > 20
    assert tokenizer.decode([ids]) == [text]
