import random
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import triptych
from tests.support import tiny
from triptych.data.stored_tokenizer import load_tokenizer
from triptych.data.tokenizer import TOKENIZER_FILE, Tokenizer
from triptych.nn.tokens import OWN_CONTROL, pad

TEXTS = [text for text, _ in tiny.documents()] + ["<s> </s> <pad>"] * 50
TOKENIZER = Tokenizer.train(TEXTS, 400)


@given(st.text())
@example("  two leading spaces, a </s> and 日本語" + "語" * 200)
@example(" ")
def test_any_text_comes_back(text):
    (decoded,) = TOKENIZER.decode(TOKENIZER.encode([text]))
    assert unicodedata.normalize("NFC", decoded) == unicodedata.normalize("NFC", text)


def test_control_tokens_in_a_text_stay_text_after_loading(tmp_path):
    (tmp_path / TOKENIZER_FILE).write_text(TOKENIZER.to_json(), encoding="utf-8")
    (ids,) = load_tokenizer(tmp_path).encode(["a </s> b <pad><s>"])
    assert min(ids) > OWN_CONTROL.end
    assert TOKENIZER.decode([ids]) == ["a </s> b <pad><s>"]


def test_training_twice_gives_the_same_vocabulary():
    assert Tokenizer.train(TEXTS[::-1], 400).to_json() == TOKENIZER.to_json()


def test_padding():
    assert pad([[7, 8], []], start=True, end=True).tolist() == [[1, 7, 8, 2], [1, 2, 0, 0]]


@pytest.mark.parametrize("name", ["own", "own without layout", "bert", "gpt2", "t5"])
def test_a_shortened_text_starts_and_ends_with_the_same_tokens(published, name):
    is_own, chance = name.startswith("own"), random.Random(0)
    tokenizer = (
        Tokenizer.train(TEXTS, 400, keep_layout=name == "own") if is_own else triptych.load(published(name)).tokenizer
    )
    pieces = [" ", " ", "  ", "\n", "rain", "the", "'s", ",", ".", "e\u0301", "語", "。", "7", "\x00", "snow" * 30]
    mixed = ["".join(chance.choices(pieces, k=3000)) for _ in range(3)]
    for text in [*mixed, "rain" * 5001 + "s", "a rain " + "snow" * 5000, " " * 20_000 + "rain"]:
        (whole,) = tokenizer.encode([text])
        for head, tail in [(30, 0), (0, 30), (10, 30)]:
            short = tokenizer.shorten(text, head, tail)
            (ids,) = tokenizer.encode([short])
            assert (ids[:head], ids[::-1][:tail]) == (whole[:head], whole[::-1][:tail])
            assert short == text or len(ids) > head + tail
    assert len(tokenizer.shorten("the rain " * 100_000, 10, 30)) < 2000


def test_the_end_of_a_text_without_spaces_or_stops_is_read_alone():
    tokenizer, text = Tokenizer.train(["雨が降る"], 300), "雨が降る" * 200_000 + "終"
    short = tokenizer.shorten(text, 20, 20)
    assert len(short) < len(text) / 2
    assert (short[:100], short[-100:]) == (text[:100], text[-100:])
