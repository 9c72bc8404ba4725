"""A published tokenizer's settings, held against transformers, and what a run keeps of them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from tokenizers import processors

import triptych
from tests.support import parity, tiny
from tests.support.commands import HUNG, ROOT, refusal
from tests.support.commands import triptych as command
from tests.support.published import edit_config, reference
from triptych.training.module import TaskModule

slow = pytest.mark.slow
LONG = "rain and snow " * 7 + "bread and cheese " * 40
TEXTS = ["rain", "the team in the snow", LONG]
PAIRS = [("rain", "bread and cheese"), (LONG, "the team"), ("snow", LONG), (LONG, LONG + "rain")]
TYPED = ["input_ids", "token_type_ids", "attention_mask"]


@pytest.fixture
def retokenized(published, tmp_path):
    """Gives a tiny model whose tokenizer has other templates and settings."""

    def make(name, single=None, pair=None, **settings):
        folder = shutil.copytree(published(name), tmp_path / name)
        usual = hf.AutoTokenizer.from_pretrained(folder)
        backend = usual.backend_tokenizer
        if single:
            named = [(token, usual.convert_tokens_to_ids(token)) for token in usual.all_special_tokens]
            backend.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=named)
        hf.PreTrainedTokenizerFast(tokenizer_object=backend, **usual.special_tokens_map | settings).save_pretrained(
            folder
        )
        return folder

    return make


def assert_same_logits(ours, folder, inputs):
    tokenizer, theirs = hf.AutoTokenizer.from_pretrained(folder), reference(folder)
    for item, logits in zip(inputs, ours.logits(ours.encode(inputs)), strict=True):
        given = tokenizer(*[item] if isinstance(item, str) else item, truncation=True, return_tensors="pt")
        parity.agree(logits / ours.temperature, theirs(**given).logits[0])
        subject = ours.subject(item)
        assert torch.equal(subject.inputs[0], given["input_ids"])
        assert len(subject.axes["encoder"][0]) == given["input_ids"].shape[1]


@pytest.mark.parametrize(
    ("single", "pair", "settings"),
    [
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]", {"truncation_side": "left"}),
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", {}),
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] [CLS]:1 $B:1 [SEP]:1", {"model_input_names": TYPED}),
        ("[CLS] $A [SEP]", "[CLS] $A [SEP]:1 $B:1 [SEP]:1", {"model_input_names": TYPED}),
        ("[SEP] $A", "[SEP] $A [SEP] $B:1", {"model_input_names": TYPED, "pad_token": "[SEP]"}),
        ("$A [SEP] [CLS]", "$A [SEP] $B:1 [SEP]:1 [CLS]:1", {"model_input_names": TYPED}),
    ],
)
def test_a_classifier_frames_and_cuts_as_its_tokenizer_does(retokenized, single, pair, settings):
    folder = retokenized("bert", single, pair, model_max_length=20, **settings)
    assert_same_logits(triptych.load(folder), folder, TEXTS + PAIRS)


def test_a_template_for_pairs_that_is_out_of_reach_refuses_only_pairs(retokenized):
    folder = retokenized("bert", "[CLS] $A [SEP]", "[CLS] $B [SEP] $A [SEP]", model_max_length=40)
    assert_same_logits(model := triptych.load(folder), folder, TEXTS)
    with pytest.raises(triptych.InputError, match="template for pairs"):
        model(PAIRS)


@pytest.mark.parametrize("single", ["<|endoftext|> $A", "$A <|endoftext|>", "<|endoftext|> <|endoftext|> $A"])
def test_a_prompt_is_framed_as_its_tokenizer_does(retokenized, single):
    parity.check_language_model(folder := retokenized("gpt2", single), TEXTS[:2], new_tokens=4)
    subject = triptych.load(folder).subject("rain")
    assert subject.inputs[0].tolist() == hf.AutoTokenizer.from_pretrained(folder)(["rain"])["input_ids"]
    assert len(subject.axes["decoder"][0]) == subject.inputs[0].shape[1]


@pytest.mark.parametrize("engine", [None, pytest.param("ctranslate2", marks=slow)])
@pytest.mark.parametrize(("single", "side"), [("$A", "right"), ("</s> $A </s>", "left")])
def test_a_source_is_framed_and_cut_as_its_tokenizer_does(retokenized, tmp_path, single, side, engine):
    folder = retokenized("flan-t5", single, model_max_length=9, truncation_side=side)
    tokenizer, theirs, ours = hf.AutoTokenizer.from_pretrained(folder), reference(folder), triptych.load(folder)
    if engine:
        command("export", folder, tmp_path / "engine", "--format", engine)
    model = triptych.load(tmp_path / "engine") if engine else ours
    for text in (text.strip() for text in TEXTS):
        given = tokenizer(text, truncation=True, return_tensors="pt")
        written = tokenizer.decode(theirs.generate(**given, max_new_tokens=12)[0], skip_special_tokens=True)
        assert model([text], beam_size=1, max_length=12)[0]["translation"] == " ".join(written.split())
        assert torch.equal((subject := ours.subject(text)).inputs[0], given["input_ids"])
        assert len(subject.axes["encoder"][0]) == given["input_ids"].shape[1]


@pytest.mark.parametrize("cleans", [True, False])
def test_spaces_are_cleaned_up_if_the_tokenizer_says_so(retokenized, cleans):
    folder = retokenized("bert", clean_up_tokenization_spaces=cleans)
    (folder / "vocab.txt").unlink()
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    stored["model"]["vocab"]["?"], stored["decoder"]["cleanup"] = stored["model"]["vocab"].pop("##z"), False
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    ids = theirs.encode("rain ?", add_special_tokens=False)
    assert triptych.load(folder).tokenizer.decode([ids]) == [theirs.decode(ids)] == ["rain?" if cleans else "rain ?"]


def test_a_tokenizers_own_code_is_never_run(retokenized, tmp_path):
    (folder := retokenized("bert")).joinpath("own.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    edit_config(folder, "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    assert "auto_map" in refusal("predict", folder, stdin="rain")
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def marian(published, tmp_path):
    """With a second language code, added as a token."""
    folder = shutil.copytree(published("marian"), tmp_path / "marian")
    tokenizer, model = hf.AutoTokenizer.from_pretrained(folder), reference(folder)
    tokenizer.add_tokens([">>fra<<"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def test_every_sentence_gets_the_language_code_of_its_line(marian):
    ours, theirs = triptych.load(marian), hf.AutoTokenizer.from_pretrained(marian)
    parts = [">>fra<< One two.", ">>fra<< Six five."]
    assert [[*ids, 0] for ids in ours.encode(parts)] == theirs(parts)["input_ids"]
    apart = ours(parts)
    for prefix in ("", ">>deu<<"):
        (whole,) = ours([">>fra<< One two. Six five."], prefix=prefix)
        assert whole["translation"] == " ".join(result["translation"] for result in apart).strip()
        assert whole["score"] == pytest.approx(sum(result["score"] for result in apart) / 2, abs=1e-5)


@slow
def test_a_language_code_that_the_model_lacks_is_refused(marian, configs, tmp_path):
    assert ">>fr<<, which this model lacks: choose among '>>fra<<'" in refusal("predict", marian, "--prefix", ">>fr<<")
    assert "Input 2 has the language code >>x<<" in refusal("predict", marian, stdin=">>deu<< one\n>>x<< two")
    flags = "--model.pretrained", marian, "--data.prefix", ">>fr<<", "--run_dir", tmp_path / "run"
    assert "data.prefix has the language code" in refusal("train", "-c", configs["translation"], *flags)


@slow
@pytest.mark.parametrize("has_pairs", [False, True])
def test_fine_tuning_reads_as_the_tokenizer_does(retokenized, configs, tmp_path, has_pairs):
    templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] [CLS]:1 $B:1 [SEP]:1"
    folder = retokenized("bert", *templates, model_max_length=8, truncation_side="left", model_input_names=TYPED)
    rows = [(text, *["a very long match"] * has_pairs, label) for text, label in tiny.documents()]
    header = ["sentence1", "sentence2", "label"] if has_pairs else ["text", "label"]
    table = tiny.write_table(tmp_path / "texts.csv", rows, header)
    settings = {"model.pretrained": str(folder), "data.path": str(table), "data.token_dropout": 0}
    _, data = triptych.build(configs["documents"], settings)
    rows = data.corpus.splits["train"][:8]
    sides = zip(*(example.input.split("\t") for example in data.examples(rows)), strict=True)
    expected = hf.AutoTokenizer.from_pretrained(folder)(*map(list, sides), truncation=True, padding=True)
    assert data.collate(rows)["inputs"].tolist() == expected["input_ids"]


@slow
@pytest.mark.parametrize("engine", ["transformers", "onnx"])
def test_an_export_of_a_classifier_reads_as_its_run_does(retokenized, tmp_path, engine):
    templates = "[SEP] $A", "[SEP] $A [SEP]:1 $B:1"
    folder = retokenized("bert", *templates, model_max_length=20, truncation_side="left", model_input_names=TYPED)
    command("export", folder, tmp_path / "out", "--format", engine, *["--int8"] * (engine == "onnx"))
    ours = triptych.load(folder)
    if engine == "transformers":
        assert_same_logits(ours, tmp_path / "out", TEXTS + PAIRS)
    again, limit = triptych.load(tmp_path / "out"), 0.05 if engine == "onnx" else 1e-5  # The first is in int8.
    assert (again.logits(again.encode(TEXTS + PAIRS)) - ours.logits(ours.encode(TEXTS + PAIRS))).abs().max() < limit


@slow
def test_the_original_tokenizer_survives_resuming_and_a_chain_of_runs(retokenized, configs, tmp_path):
    templates = {"default": "{{ messages[0].content }}<|im_end|>", "tools": "{{ tools }}"}
    origin = retokenized("qwen3", chat_template=templates, extra_special_tokens=["<|im_end|>"], padding_side="right")
    files = {file.relative_to(origin): file.read_bytes() for file in origin.rglob("*.j*") if "config" not in file.name}
    settings = json.loads((origin / "tokenizer_config.json").read_bytes())
    first, second, train = tmp_path / "first", tmp_path / "second", ("train", "-c", configs["language_model"])
    command(*train, "--model.pretrained", origin, "--model.lora.rank=2", "--trainer.max_steps=2", "--run_dir", first)
    shutil.rmtree(origin)
    command("train", "--resume", first, "--trainer.max_steps=4")
    command(*train, "--model.pretrained", first, "--trainer.max_steps=2", "--run_dir", second)
    shutil.rmtree(first)
    shutil.rmtree(second / "model")
    command("train", "--resume", second)
    command("export", second, tmp_path / "own")
    TaskModule.load_from_checkpoint(second / "checkpoints" / "best.ckpt").predictor().save(tmp_path / "saved")
    for place in ("own", "saved"):
        command("export", tmp_path / place, out := tmp_path / f"theirs-{place}", "--format", "transformers")
        assert {name: (out / name).read_bytes() for name in files} == files
        assert json.loads((out / "tokenizer_config.json").read_bytes()) == settings
        assert hf.AutoTokenizer.from_pretrained(out).chat_template == templates


@slow
def test_predicting_from_a_run_imports_no_transformers(published, configs, tmp_path):
    origins = {"documents": "xlm-roberta", "language_model": "qwen2", "translation": "marian"}
    for task, name in origins.items():
        flags = "--model.pretrained", published(name), "--trainer.max_steps=1", "--run_dir", tmp_path / task
        command("train", "-c", configs[task], *flags)
    script = "import sys, triptych; [triptych.load(run)(['one']) for run in sys.argv[1:]]; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    arguments = [sys.executable, "-c", script, *origins]
    imported = subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True, timeout=HUNG).split()
    assert "tokenizers" in imported
    assert "transformers" not in imported
