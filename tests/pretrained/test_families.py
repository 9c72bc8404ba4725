import json
import shutil

import pytest
import safetensors.torch
import torch

import triptych
from tests.support import parity, tiny
from tests.support.commands import refusal
from tests.support.commands import triptych as command
from tests.support.published import edit_config, reference

TEXTS = ["Bread and CHEESE, of course", "rain", "a very long match of the team in the snow"]


@pytest.fixture
def copy(published, tmp_path):
    return lambda name: shutil.copytree(published(name), tmp_path / name)


@pytest.mark.parametrize("name", ["bert", "bert-mlm", "distilbert", "distilbert-mlm"])
def test_berts_match_transformers(published, name):
    parity.check_documents(published(name), TEXTS)


def test_a_sentence_model_is_read_from_its_mean(copy):
    folder = copy("bert-mlm")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    assert triptych.load(folder).config.pooling == "mean"
    parity.check_documents(folder, TEXTS)


def test_a_cased_vocabulary_keeps_its_case(copy):
    folder = copy("bert")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    parity.check_documents(folder, TEXTS)


@pytest.mark.parametrize("name", ["vit", "vit-base"])
def test_vits_match_transformers(published, name):
    parity.check_images(published(name), [tiny.picture("red", size=(31, 17)), tiny.picture("blue")])


def test_gpt2_matches_transformers(published):
    parity.check_language_model(published("gpt2"), TEXTS, new_tokens=12)


@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_t5_matches_transformers(published, name):
    parity.check_translator(
        published(name), ["one two " * 12, "six", "five four"], ["eins", "sechs " * 20, "fünf vier"]
    )


@pytest.mark.parametrize(
    ("name", "text"), [("t5", "one </s> <pad>"), ("gpt2", "<|endoftext|>"), ("bert", "[SEP] [PAD]")]
)
def test_a_control_token_in_a_users_text_stays_text(published, name, text):
    model = triptych.load(published(name))
    control = model.description.control
    assert not {control.pad, control.start, control.end} & set(model.encode([text])[0])


def test_t5_is_told_its_task(published):
    model = triptych.load(published("t5"))
    assert model.encode(["one", " "]) == model.tokenizer.encode(["translate English to German: one", ""])
    assert model(["two"], prefix="one") == model(["one two"], prefix="") != model(["one two"])


@pytest.mark.parametrize("layout", ["shards", "bin", "half"])
def test_weights_load_however_they_are_stored(copy, layout):
    folder = copy("gpt2")
    theirs = reference(folder).half().float()
    (folder / "model.safetensors").unlink()
    if layout == "bin":
        torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    else:
        theirs.to(torch.half if layout == "half" else torch.float).save_pretrained(folder, max_shard_size="20KB")
    ids = torch.tensor([[5, 6, 7]])
    parity.agree(triptych.load(folder).network(ids), theirs.float()(ids).logits)


def test_a_pickle_that_would_run_code_is_refused(copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    folder = copy("gpt2")
    (folder / "model.safetensors").unlink()
    torch.save({"wte.weight": Trap()}, folder / "pytorch_model.bin")
    assert "holds more than tensors" in refusal("predict", folder, stdin="one")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("bert", {"model_type": "roberta"}, "'roberta'"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ("bert", {"problem_type": "regression"}, "regression"),
        ("bert", {"num_hidden_layers": 1}, "left unused: 'encoder.layer.1."),
        ("bert", {"num_hidden_layers": 3}, "lacks the weight encoder.layer.2."),
        ("bert", {"intermediate_size": 41}, "feedforward"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("t5", {"relative_attention_max_distance": 64}, "relative_attention_max_distance"),
        ("vit", {"qkv_bias": False}, "qkv_bias"),
        ("vit", {"file": "preprocessor_config.json", "do_center_crop": True}, "do_center_crop"),
        ("vit", {"file": "preprocessor_config.json", "size": {"shortest_edge": 12}}, "size"),
    ],
)
def test_what_would_change_the_output_is_refused_by_name(copy, name, options, named):
    edit_config(folder := copy(name), **options)
    assert named in refusal("predict", folder)


def test_an_output_layer_that_the_config_calls_tied_must_be_so(copy):
    file = copy("gpt2") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(weights | {"lm_head.weight": weights["transformer.wte.weight"] + 1}, file)
    assert "left unused: 'lm_head.weight'" in refusal("predict", file.parent)


@pytest.mark.parametrize(
    ("name", "file"), [("gpt2", "tokenizer.json"), ("gpt2", "model.safetensors"), ("vit", "preprocessor_config.json")]
)
def test_a_missing_file_is_named(copy, name, file):
    ((folder := copy(name)) / file).unlink()
    assert f"has no {file}" in refusal("predict", folder)


def test_a_model_without_a_head_says_how_to_get_one(published):
    assert "--model.pretrained" in refusal("predict", published("bert-mlm"), stdin="rain")


def test_a_published_model_is_scored_and_exported_as_it_is(published, tmp_path):
    rows = tiny.documents(30)
    guesses = triptych.load(published("bert"))([text for text, _ in rows])
    table = tiny.write_table(tmp_path / "texts.csv", rows)
    picture = ["--picture", tmp_path / "confusion.png"]
    (report,) = command("evaluate", published("bert"), "--data.path", table, "--json", *picture).objects
    right = sum(guess["label"] == label for guess, (_, label) in zip(guesses, rows, strict=True))
    assert report["metrics"]["test/accuracy"] == right / 30
    command("export", published("bert"), tmp_path / "exported")
    assert triptych.load(tmp_path / "exported")([text for text, _ in rows]) == guesses
