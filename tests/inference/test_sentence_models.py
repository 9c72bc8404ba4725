"""The settings of sentence-transformers, held against what its documentation says that they do."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf

import triptych
from tests.support import parity
from tests.support.commands import refusal
from tests.support.commands import triptych as command
from tests.support.published import reference

TEXTS = ["Rain", "Bread and CHEESE, of course, for the team in the snow"]
PROMPTED = {"prompts": {"query": "the food: "}, "default_prompt_name": "query"}


@pytest.fixture
def sentence_model(published, tmp_path):
    def make(modules=(), encoder=None, model=None, pooling=None):
        folder = shutil.copytree(published("roberta-mlm"), tmp_path / "sentences")
        parts = [("Transformer", None), ("Pooling", {"pooling_mode": "mean"} | (pooling or {})), *modules]
        files = {"sentence_bert_config.json": encoder or {}, "config_sentence_transformers.json": model or {}}
        files["modules.json"] = []
        for number, (kind, options) in enumerate(parts):
            path = f"{number}_{kind}" if number else ""
            files["modules.json"].append({"path": path, "type": f"sentence_transformers.models.{kind}"})
            if options:
                (folder / path).mkdir()
                files[f"{path}/config.json"] = options
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return folder

    return make


def means(folder, texts, skipped=0, length=40):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(folder), reference(folder).base_model
    given = (tokenizer(text, truncation=True, max_length=length, return_tensors="pt") for text in texts)
    return torch.stack([model(**inputs).last_hidden_state[0, skipped:].mean(0) for inputs in given]).detach()


def test_its_length_prompt_and_lower_casing_are_followed(sentence_model):
    folder = sentence_model(encoder={"max_seq_length": 12, "do_lower_case": True}, model=PROMPTED)
    expected = means(folder, [f"the food: {text.lower()}" for text in TEXTS], length=12)
    parity.agree(triptych.load(folder).embed(TEXTS), expected)


def test_a_prompt_can_be_left_out_of_the_mean(sentence_model):
    folder = sentence_model(model=PROMPTED, pooling={"include_prompt": False})
    skipped = len(hf.AutoTokenizer.from_pretrained(folder)("the food: ")["input_ids"]) - 1
    parity.agree(triptych.load(folder).embed(TEXTS), means(folder, [f"the food: {text}" for text in TEXTS], skipped))


def test_the_modules_after_the_pooling_are_followed_also_once_exported(sentence_model, tmp_path):
    dense = {"in_features": 24, "out_features": 7, "activation_function": "torch.nn.modules.activation.Tanh"}
    modules = [("Dense", dense), ("Dropout", None), ("LayerNorm", {"dimension": 7}), ("Normalize", None)]
    folder = sentence_model(modules, model={"truncate_dim": 5})
    matrix, (gain, shift) = torch.randn(7, 24), torch.randn(2, 7)
    torch.save({"linear.weight": matrix}, folder / "2_Dense" / "pytorch_model.bin")
    norm = {"norm.weight": gain.clone(), "norm.bias": shift.clone()}
    safetensors.torch.save_file(norm, folder / "4_LayerNorm" / "model.safetensors")
    expected = F.normalize(F.layer_norm((means(folder, TEXTS) @ matrix.T).tanh(), [7], gain, shift))[:, :5]
    command("export", folder, tmp_path / "exported")
    for place in (folder, tmp_path / "exported"):
        parity.agree(triptych.load(place).embed(TEXTS), expected)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"modules": [("Router", None)]}, "Router module"),
        ({"modules": [("Dense", {"activation_function": "mine.Own"})]}, "activation_function"),
        ({"modules": [("Dense", {"use_residual": True})]}, "use_residual"),
        ({"encoder": {"tokenizer_args": {"add_prefix_space": True}}}, "add_prefix_space"),
        ({"encoder": {"query_length": 8}}, "query_length"),
        ({"model": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"model": {"default_prompt_name": "absent"}}, "default_prompt_name"),
        ({"model": PROMPTED, "pooling": {"pooling_mode": "cls", "include_prompt": False}}, "include_prompt"),
    ],
)
def test_another_setting_is_refused_by_name(sentence_model, settings, named):
    assert named in refusal("predict", sentence_model(**settings))


@pytest.mark.slow
def test_fine_tuning_keeps_the_settings_and_may_read_further(sentence_model, configs):
    folder = sentence_model(encoder={"max_seq_length": 12, "do_lower_case": True}, model=PROMPTED)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    for length, settings in ((12, {}), (30, {"data.max_length": 30})):
        settings |= {"model.pretrained": str(folder), "data.token_dropout": 0}
        _, data = triptych.build(configs["documents"], settings)
        rows = data.corpus.splits["train"][:8]
        texts = [f"the food: {example.input.lower()}" for example in data.examples(rows)]
        expected = tokenizer(texts, truncation=True, max_length=length, padding=True)["input_ids"]
        assert data.collate(rows)["inputs"].tolist() == expected


@pytest.mark.slow
def test_a_fine_tuned_export_lower_cases_and_names_its_prompt(sentence_model, configs, tmp_path):
    folder = sentence_model([("Normalize", None)], {"max_seq_length": 12, "do_lower_case": True}, PROMPTED)
    flags = "--model.pretrained", folder, "--trainer.max_steps=2", "--run_dir", tmp_path / "run"
    command("train", "-c", configs["documents"], *flags)
    said = command("export", tmp_path / "run", tmp_path / "theirs", "--format", "transformers").err
    assert "Put 'the food: ' before each text" in said
    theirs = hf.pipeline("text-classification", tmp_path / "theirs", truncation=True)
    expected = [result["score"] for result in theirs([f"the food: {text}" for text in TEXTS])]
    for place in ("run", "theirs"):
        found = [result["probability"] for result in triptych.load(tmp_path / place)(TEXTS)]
        assert found == pytest.approx(expected, abs=1e-5)
