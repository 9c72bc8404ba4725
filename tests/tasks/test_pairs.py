import itertools

import pytest
import torch
import transformers as hf

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from tests.support.published import reference
from tests.support.reading import content, documents
from triptych import InputError, load

TEXTS = tiny.documents(120)
# Each label is the second text's topic, so a model must tell the two apart.
ROWS = [(first, second, label) for (first, _), (second, label) in zip(TEXTS[::-1], TEXTS, strict=True)]
SIDES = ["rain", "the rain and snow " * 4, "bread and cheese " * 7, "a goal " * 30]
PAIRS = [(first.strip(), second.strip()) for first, second in itertools.product(SIDES, repeat=2)]


@pytest.fixture
def table(tmp_path):
    return tiny.write_table(tmp_path / "pairs.csv", ROWS, ("premise", "hypothesis", "label"))


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "modernbert"])
def test_a_published_model_has_the_tokens_and_logits_of_transformers(published, name):
    ours, theirs = load(published(name)), reference(published(name))
    tokenizer = hf.AutoTokenizer.from_pretrained(published(name))
    options = {"padding": True, "truncation": True, "max_length": ours.description.max_length, "return_tensors": "pt"}
    batch = tokenizer(*map(list, zip(*PAIRS, strict=True)), **options, return_token_type_ids=name == "bert")
    encoded = ours.encode(PAIRS)
    assert torch.equal(
        ours.description.batch([ours.windows(own, "truncate")[0] for own in encoded]), batch["input_ids"]
    )
    torch.testing.assert_close(ours.logits(encoded), theirs(**batch).logits.detach(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_model_from_scratch_tells_the_two_texts_apart(configs, table, tmp_path):
    flags = "-c", configs["documents"], "--data.path", table, "--model.core.positions=none", "--model.bigram_buckets=0"
    triptych("train", *flags, "--trainer.max_epochs=15", "--run_dir", run := tmp_path / "run")
    assert results(run)["metrics"]["test/accuracy"] > 0.9
    model, pairs = load(run), [row[:2] for row in ROWS]
    labels = [own["label"] for own in model(pairs)]
    renamed = tiny.write_table(tmp_path / "b.csv", ROWS, ("a", "b", "label"))
    for given in ([table], [renamed, "--column=a", "--pair_column=b"], ["-"]):
        found = triptych("predict", run, *given, "--json", stdin="\n".join(map("\t".join, pairs))).objects
        assert [own["label"] for own in found] == labels
    assert len(triptych("predict", run, run / "examples.txt").out.splitlines()) == 4
    options = "--data.path", renamed, "--data.text_column=a", "--data.pair_column=b", "--json"
    right = sum(label == row[2] for label, row in zip(labels, ROWS, strict=True))
    assert triptych("evaluate", run, *options).objects[0]["metrics"]["test/accuracy"] == right / len(ROWS)
    assert "is not a pair" in refusal("predict", run, stdin="rain")
    assert model.subject(("rain", "snow")).axes["encoder"][1].texts == ["rain", "[SEP]", "snow"]
    triptych("deletion", run, "--examples=2")
    # Without segments or positions, nothing shows which text a word is in.
    triptych("train", *flags, "--model.segments=false", "--trainer.max_steps=2", "--run_dir", tmp_path / "blind")
    there, back = load(tmp_path / "blind")([pairs[0], pairs[0][::-1]])
    assert there == pytest.approx(back, abs=1e-5)


@pytest.mark.parametrize("name", ["bert-mlm", pytest.param("roberta-mlm", marks=pytest.mark.slow)])
def test_a_fine_tuned_model_exports_with_its_pairs(configs, published, table, tmp_path, name):
    flags = "--data.path", table, "--model.pretrained", published(name), "--trainer.max_steps=3"
    triptych("train", "-c", configs["documents"], *flags, "--run_dir", tmp_path / "run")
    triptych("export", tmp_path / "run", tmp_path / "theirs", "--format", "transformers")
    inputs = [{"text": first, "text_pair": second} for first, second in PAIRS]
    found = hf.pipeline("text-classification", tmp_path / "theirs")(inputs, truncation=True)
    expected = [own["probability"] for own in load(tmp_path / "run")(PAIRS)]
    assert [own["score"] for own in found] == pytest.approx(expected, abs=1e-5)


def test_pairs_are_found_by_their_names_or_by_an_option(table, tmp_path):
    other = tiny.write_table(tmp_path / "b.csv", ROWS, ("text", "reply", "label"))
    expected = sorted((f"{first}\t{second}", label) for first, second, label in ROWS)
    assert content(documents(table)) == content(documents(other, pair_column="reply")) == expected


def test_a_model_of_single_texts_refuses_a_pair(trained):
    with pytest.raises(InputError, match="trained on single texts"):
        load(trained("documents"))([("rain", "snow")])
