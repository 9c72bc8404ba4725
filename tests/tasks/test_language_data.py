import itertools
import textwrap

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.reading import content, language, warnings
from triptych import InputError
from triptych.tasks.language_model.model import pack
from triptych.tasks.language_model.reader import passages

NUMBERED = "".join(f"Line {number} is here.  \n" + "\n\t" * (number % 7 == 0) for number in range(2000))


@pytest.mark.parametrize(
    "text", [NUMBERED, "word " * 5000, "字" * 9000, "short"], ids=["lines", "words", "han", "short"]
)
def test_passages_join_to_the_text_and_are_bounded(text):
    found = list(passages(text.split("\n")))
    assert "".join(found) == text.strip()
    assert all(1000 <= len(passage) <= 3000 for passage in found[:-1])


def test_passages_are_cut_where_a_tokenizer_cuts():
    def words(text):
        return [word for word, _ in tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)]

    assert [word for passage in passages(NUMBERED.split("\n")) for word in words(passage)] == words(NUMBERED.strip())


@given(st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.booleans())), st.integers(1, 6))
def test_packing_predicts_every_token_once_in_full_windows(given_passages, size):
    windows = [window.tolist() for window in pack(given_passages, size, separator=0)]
    stream = [t for i, (tokens, starts) in enumerate(given_passages) for t in [0] * (starts or i == 0) + tokens]
    assert [token for window in windows for token in window[1:]] == stream[1:]
    assert all(len(first) == size + 1 and first[-1] == second[0] for first, second in itertools.pairwise(windows))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 8), st.integers(0, 7))
def test_strided_windows_score_every_token_once(lengths, stride, repeated):
    ends = list(itertools.accumulate(lengths, initial=1))
    parts = [(range(start, end), False) for start, end in itertools.pairwise(ends)]
    first, *rest = (window.tolist() for window in pack(parts, stride + repeated, 0, stride))
    assert first[1:] + [token for window in rest for token in window[1 + repeated :]] == list(range(1, ends[-1]))
    assert [window[0] for window in rest] == [stride * number for number in range(1, len(rest) + 1)]
    assert all(len(window) > 1 + repeated for window in rest)


@pytest.mark.parametrize(
    "texts",
    [
        [f"\nStory {number} is about a fox.\n" for number in range(300)],
        *(["字" * (3000 - inside), "文" * 4000, "end"] for inside in (0, 1, 7, 12, 13)),
    ],
    ids=["lines", *(f"cut {inside} into it" for inside in (0, 1, 7, 12, 13))],
)
def test_gpt2s_marker_ends_a_document_wherever_passages_are_cut(tmp_path, texts):
    (tmp_path / "a.txt").write_text(whole := "<|endoftext|>".join(texts).strip(), encoding="utf-8")
    reader, found = language(tmp_path / "a.txt").reader(), []
    for passage in reader.read("train"):
        found.append(passage.input if passage.target == "starts" else found.pop() + passage.input)
    assert found == whole.split("<|endoftext|>")
    assert f"({len(texts) - 1} found)" in [*reader.report.layout][-1]


def test_markers_around_rows_add_no_document(tmp_path):
    texts = [text for text, _ in tiny.documents(30)]
    marked = tiny.write_table(tmp_path / "a.csv", [(f"<|endoftext|>{text}<|endoftext|>",) for text in texts], ["text"])
    assert content(language(marked)) == sorted((text, "starts") for text in texts)


def test_one_file_is_split_and_trained_on_in_full_windows(tmp_path):
    (tmp_path / "book.txt").write_text(NUMBERED)
    data = language(tmp_path / "book.txt", max_length=32, batch_tokens=100)
    assert {batch["inputs"].shape[1] for batch in data.train_dataloader()} == {32}
    assert next(iter(data.train_dataloader()))["units"] == 96
    for split, rows in data.corpus.splits.items():
        windows = data.windows.take(np.concatenate([share.rows for share in data.evaluation_shards(split, 0, 1)]))
        (text,) = data.tokenizer.decode([np.concatenate([window[1:] for window in windows])])
        assert text == "".join(data.corpus.take("input", rows))
    assert sum(len(text) for text, _ in content(data)) == len(NUMBERED.strip())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_as_a_clean_one(tmp_path, encoding):
    text = NUMBERED.replace("here", "déjà là")
    (tmp_path / "clean.txt").write_text(text, encoding="utf-8")
    (tmp_path / "saved.TXT").write_text(f"\n\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert content(language(tmp_path / "saved.TXT")) == content(language(tmp_path / "clean.txt"))


def test_rows_and_files_are_documents(tmp_path):
    texts = [text for text, _ in tiny.documents(30)]
    table = tiny.write_table(tmp_path / "table.csv", [(text, "x") for text in [*texts, ""]])
    (tmp_path / "files" / "deep").mkdir(parents=True)
    for number, text in enumerate(texts):
        (tmp_path / "files" / "deep" / f"{number}.txt").write_text(text, encoding="utf-8")
    tiny.picture("red").save(tmp_path / "files" / "cover.png")
    assert content(language(table)) == content(language(tmp_path / "files")) == sorted((t, "starts") for t in texts)
    assert "'cover.png'" in warnings(language(tmp_path / "files"))


def test_too_little_text_is_refused(tmp_path):
    (tmp_path / "note.txt").write_text("Buy milk.")
    with pytest.raises(InputError, match="too few distinct"):
        language(tmp_path / "note.txt").prepare_data()


def test_shifted_windows_are_runs_of_the_training_text_that_start_anywhere(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(4000))), encoding="utf-8")
    data = language(tmp_path / "text.txt", max_length=32, tokens="characters", shift_windows=True)
    windows = data.windows.take(np.arange(data.summary["windows"]["train"]))
    text = np.concatenate([windows[0][:1], *(window[1:] for window in windows)]).astype(np.uint16).tobytes()
    batch = data.collate(data.plan.rows)
    assert batch["inputs"].shape == (len(data.plan.rows), 32)
    assert (batch["inputs"][:, 1:] == batch["targets"][:, :-1]).all()
    runs = np.column_stack([batch["inputs"][:, 0], batch["targets"]]).astype(np.uint16)
    shifts = [text.index(run.tobytes()) // 2 - 32 * row for row, run in enumerate(runs)]
    assert set(shifts) == set(range(32))


@pytest.mark.parametrize("is_copy", [True, False])
def test_an_own_test_split_is_reported_if_it_repeats_train_with_other_line_breaks(tmp_path, is_copy):
    words = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefgh"), (12_000, 5))]
    (tmp_path / "train.txt").write_text(" ".join(words[:9_000]))
    (tmp_path / "val.txt").write_text(" ".join(words[9_000:10_000]))
    (tmp_path / "test.txt").write_text(textwrap.fill(" ".join(words[3_333:5_333] if is_copy else words[10_000:])))
    data = language(tmp_path, tokens="characters")
    assert data.summary["test_in_train"] == is_copy * len(data.corpus.splits["test"])
    assert ("also occur in train" in warnings(data)) == is_copy
