import shutil

import pytest
import torch
import transformers as hf

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from triptych import load

TEXT = "one two café, three\nfour"
AS_GPT2 = "--model.core.positions=learned", "--model.core.activation=gelu"


def train(configs, tokenizer, run, *flags):
    settings = "--data.tokenizer", tokenizer, "--trainer.max_steps=2", *flags
    return triptych("train", "-c", configs["language_model"], *settings, "--run_dir", run)


@pytest.mark.parametrize(("name", "end"), [("gpt2", "<|endoftext|>"), ("llama", "</s>"), ("bert", "[SEP]")])
@torch.no_grad()
def test_a_run_from_scratch_has_the_tokens_of_transformers_and_exports_them(configs, published, tmp_path, name, end):
    with torch.enable_grad():
        train(configs, published(name), run := tmp_path / "run", *AS_GPT2)
    theirs, model = hf.AutoTokenizer.from_pretrained(published(name)), load(run)
    ids = [token for token in theirs(TEXT)["input_ids"] if token not in (theirs.cls_token_id, theirs.sep_token_id)]
    assert model.description.opening + model.tokenizer.encode([TEXT])[0] == ids
    assert model.description.vocabulary_size == len(theirs)
    assert model.description.control.end == theirs.convert_tokens_to_ids(end)
    triptych("export", run, tmp_path / "out", "--format", "transformers")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT)["input_ids"] == ids
    exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens := torch.tensor([ids[:24]])).logits
    torch.testing.assert_close(exported, model.network(tokens), atol=1e-4, rtol=1e-4)


def test_a_lone_file_serves_as_its_folder_does_and_an_edit_to_it_is_noticed(configs, published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(published("gpt2") / "tokenizer.json", "mine.json")
    train(configs, published("gpt2"), "folder")
    train(configs, "mine.json", "file")
    assert results(tmp_path / "file")["metrics"] == results(tmp_path / "folder")["metrics"]
    monkeypatch.chdir(tmp_path / "folder")
    assert triptych("evaluate", tmp_path / "file", "--json").objects[0]["metrics"]["test/loss"] > 0
    shutil.copy(published("qwen2") / "tokenizer.json", tmp_path / "mine.json")
    train(configs, tmp_path / "mine.json", tmp_path / "other")
    assert load(tmp_path / "other").description.vocabulary_size != load(tmp_path / "file").description.vocabulary_size


def test_a_successor_inherits_it(configs, published, trained, tmp_path):
    train(configs, trained("language_model") / "model" / "tokenizer.json", tmp_path / "first")
    (tmp_path / "new.txt").write_text(tiny.counting(600).replace("six", "seven"))
    flags = "--model.pretrained", tmp_path / "first", "--data.path", tmp_path / "new.txt", "--trainer.max_steps=1"
    triptych("train", "-c", configs["language_model"], *flags, "--run_dir", tmp_path / "second")
    tokenizers = [load(run).tokenizer for run in (trained("language_model"), tmp_path / "first", tmp_path / "second")]
    assert len({(len(own), *own.encode([TEXT])[0]) for own in tokenizers}) == 1


def test_what_cannot_be_used_is_refused(configs, published, tmp_path):
    command = "data", "-c", configs["language_model"], "--data.tokenizer"
    assert "is not there" in refusal(*command, tmp_path / "gone.json")
    assert "is no tokenizer.json" in refusal(*command, configs["language_model"])
    assert "has no tokenizer.json" in refusal(*command, tmp_path)
    assert "pair of tokenizers" in refusal(*command, published("marian"))
    assert "data.tokenizer replaces it" in refusal(*command, published("gpt2"), "--data.vocabulary_size=300")
    assert "has its tokenizer" in refusal(*command, published("gpt2"), "--model.pretrained", published("gpt2"))


def test_an_export_with_its_own_code_keeps_the_start_token_and_generates_for_a_batch(configs, published, tmp_path):
    train(configs, published("llama") / "tokenizer.json", tmp_path / "run", "--model.core.mixer=gla")
    triptych("export", tmp_path / "run", out := tmp_path / "out", "--format", "transformers")
    theirs, ours = hf.AutoTokenizer.from_pretrained(out, trust_remote_code=True), load(tmp_path / "run")
    assert [theirs.bos_token_id] == ours.description.opening
    assert theirs(TEXT)["input_ids"] == ours.encode([TEXT])[0]
    model, prompts = hf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True), ["one", "one two three"]
    batch = model.generate(**theirs(prompts, padding=True, return_tensors="pt"), max_new_tokens=1)
    assert batch[:, -1].tolist() == [
        int(ours.network(torch.tensor([ids]))[0, -1].argmax()) for ids in ours.encode(prompts)
    ]
    assert model.generate(max_new_tokens=1)[0, 0] == theirs.bos_token_id
