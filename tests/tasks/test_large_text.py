"""Running text in shards, and `data.max_tokens`."""

import json

import datasets
import numpy as np
import pytest

from tests.support.commands import triptych
from tests.support.reading import language, layout
from triptych.data import text_shards
from triptych.errors import InputError
from triptych.tasks.language_model.model import pack


def documents(count, seed=0):
    generator = np.random.default_rng(seed)
    words = ["".join(generator.choice(list("abcdeé"), 4)) for _ in range(300)] + ["</s>", "\n"]
    return [" ".join(generator.choice(words, generator.integers(50, 900))) for _ in range(count)]


@pytest.fixture
def corpus(tmp_path):
    texts = documents(60)
    texts += [f"Again: {text}" for text in texts[:30]]  # Copies that are cut elsewhere.
    (path := tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def windows(data):
    return [window.tolist() for window in data.windows.take(range(len(data.windows.lengths)))]


def prepared(path, cache, monkeypatch, **options):
    monkeypatch.setenv("TRIPTYCH_CACHE", str(cache))
    data = language(path, max_length=32, vocabulary_size=400, **options)
    data.prepare_data()
    return data


def test_shards_in_several_processes_give_the_tokens_and_the_record_of_one_pass(corpus, tmp_path, monkeypatch):
    whole = prepared(corpus, tmp_path / "whole", monkeypatch)
    monkeypatch.setattr(text_shards, "_CHARACTERS_IN_SHARD", 20_000)
    data = prepared(corpus, tmp_path / "parts", monkeypatch)
    expected = []
    for rows in data.corpus.splits.values():
        passages = [(data.tokenizer.encode([own.input])[0], own.target == "starts") for own in data.examples(rows)]
        expected += [window.tolist() for window in pack(passages, 32, data.description.control.end)]
    assert windows(data) == expected
    assert "left out of train" in layout(data)
    assert data.summary == whole.summary
    assert np.array_equal(*(np.load(own.trained_on)["marks"] for own in (data, whole)))
    assert not (data.folder / "shards").exists()


def test_an_interrupted_preparation_keeps_its_shards(corpus, tmp_path, monkeypatch):
    def counted(job):
        if len(made) == stop:
            raise KeyboardInterrupt
        made.append(job)
        return columns(job)

    columns, made, stop = text_shards._Tokenizing.columns, [], None
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    monkeypatch.setattr(text_shards, "_CHARACTERS_IN_SHARD", 20_000)
    monkeypatch.setattr(text_shards._Tokenizing, "columns", counted)
    whole, count = windows(prepared(corpus, tmp_path / "whole", monkeypatch)), len(made)
    made, stop = [], 3
    with pytest.raises(KeyboardInterrupt):
        prepared(corpus, tmp_path / "parts", monkeypatch)
    made, stop = [], None
    assert windows(prepared(corpus, tmp_path / "parts", monkeypatch)) == whole
    assert len(made) == count - 3 > 0


@pytest.fixture
def hub_copy(tmp_path):
    """Has FineWeb's columns. Its second file is damaged, so it cannot be read to its end."""
    (folder := tmp_path / "web").mkdir()
    rows = [
        {"text": text[:400], "id": f"<urn:{number}>", "dump": "CC-2013", "url": f"site{number}/page", "score": 2.5}
        for number, text in enumerate(documents(2500))
    ]
    datasets.Dataset.from_list(rows).to_parquet(folder / "train-0.parquet", batch_size=100)
    (folder / "train-1.parquet").write_bytes(b"not Parquet")
    (folder / "README.md").write_text("---\nconfigs: [{config_name: sample, data_files: train-*}]\n---\n")
    return folder


def test_max_tokens_streams_only_the_start_of_a_hubs_data(hub_copy):
    flags = "--data.path", hub_copy, "--data.subset=sample", "--data.max_length=64", "--data.max_tokens=50_000"
    (summary,) = triptych("data", "-c", "language-model.yaml", "--json", *flags).objects
    assert summary["tokens"]["train"] == 50_000 // 64 * 64
    assert min(summary["tokens"].values()) > 0
    with pytest.raises(InputError, match="cannot be streamed"):
        language(hub_copy, max_tokens=10**9).prepare_data()


def test_max_tokens_keeps_the_start_of_train_and_all_of_the_datas_own_splits(tmp_path):
    for seed, (name, count) in enumerate({"train": 400, "val": 5, "test": 5}.items()):
        (tmp_path / f"{name}.txt").write_text("\n".join(documents(count, seed)), encoding="utf-8")
    whole, part = (language(tmp_path, tokens="bytes", max_length=100, max_tokens=most) for most in (None, 30_050))
    assert windows(part) == windows(whole)[:300] + windows(whole)[whole.summary["windows"]["train"] :]
    assert part.summary["splits"]["train"] < whole.summary["splits"]["train"] / 3


@pytest.mark.parametrize("options", [{"max_tokens": 5}, {"max_tokens": 10**6, "max_train": 5}])
def test_max_tokens_is_used_or_refused(corpus, options):
    with pytest.raises(InputError, match="max_tokens"):
        language(corpus, **options)
