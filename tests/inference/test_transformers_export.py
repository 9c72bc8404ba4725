"""An export is held against its run, through the Auto classes and the pipelines of transformers."""

import json
import shutil

import pytest
import torch
import transformers as hf

from tests.support import parity, tiny
from tests.support.commands import refusal, triptych
from triptych import load
from triptych.nn.tokens import pad

TEXTS = ["rain", "Bread and CHEESE, of course", "a very long match of the team in the snow"]
AWKWARD = [" rain \n", "of course [SEP] </s>"]
"""A vocabulary of our own is exported so that it reads these as Triptych does. A published one is left as it was."""
slow = pytest.mark.slow


@pytest.fixture
def exported(configs, tmp_path):
    def export(task, *flags):
        triptych("train", "-c", configs[task], "--trainer.max_steps=4", *flags, "--run_dir", tmp_path / "run")
        triptych("export", tmp_path / "run", tmp_path / "theirs", "--format", "transformers")
        return load(tmp_path / "run"), tmp_path / "theirs"

    return export


def kind_of(folder):
    return json.loads((folder / "config.json").read_bytes())["model_type"]


def loaded_whole(auto, folder):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def assert_same_answers(ours, folder, inputs, **options):
    is_text = isinstance(inputs[0], str)
    loaded_whole(hf.AutoModelForSequenceClassification if is_text else hf.AutoModelForImageClassification, folder)
    pipeline = hf.pipeline(ours.card.pipeline_tag, folder, **options)
    for own, other in zip(ours(inputs, top_k=3), pipeline(inputs, top_k=3, batch_size=3), strict=True):
        expected = {str(entry["label"]): entry["probability"] for entry in own["top_k"]}
        assert {entry["label"]: entry["score"] for entry in other} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("bert-mlm", ["--model.pooling=mean"]),
        ("modernbert-mlm", ["--model.lora.rank=2"]),
        pytest.param("bert-mlm", [], marks=slow),
        pytest.param("distilbert-mlm", ["--model.pooling=mean"], marks=slow),
        pytest.param("roberta-mlm", ["--model.pooling=mean"], marks=slow),
        pytest.param("xlm-roberta", ["--data.max_length=20"], marks=slow),
        pytest.param("modernbert", [], marks=slow),
    ],
)
def test_a_fine_tuned_text_classifier(exported, published, name, flags):
    ours, folder = exported("documents", "--model.pretrained", published(name), *flags)
    assert kind_of(folder) == name.removesuffix("-mlm")
    assert ours.temperature != 1
    assert_same_answers(ours, folder, TEXTS, truncation=True)


def test_added_tokens_of_white_space_survive(exported, published, tmp_path):
    shutil.copytree(published("roberta-mlm"), origin := tmp_path / "origin")
    tokenizer, model = hf.AutoTokenizer.from_pretrained(origin), hf.AutoModelForMaskedLM.from_pretrained(origin)
    tokenizer.add_tokens(["   ", "<user>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(origin)
    model.save_pretrained(origin)
    assert_same_answers(*exported("documents", "--model.pretrained", origin), ["rain   café", "rain <user> snow"])


def test_several_labels_get_a_sigmoid_each(exported, published, tmp_path):
    table = tiny.write_table(
        tmp_path / "a.csv", [(text, label + ";a" * ("the" in text)) for text, label in tiny.documents()]
    )
    flags = ("--model.pretrained", published("bert-mlm"), "--data.path", table, "--data.label_separator=;")
    assert_same_answers(*exported("documents", *flags), TEXTS)


BERT_LIKE = ("core.norm_placement=post", "embedding_norm=true", "head_norm=false", "bigram_buckets=0")


@pytest.mark.parametrize("pooling", ["cls", pytest.param("mean", marks=slow)])
def test_a_text_classifier_from_scratch(exported, pooling):
    assert_same_answers(
        *exported("documents", *(f"--model.{flag}" for flag in (*BERT_LIKE, f"pooling={pooling}"))), TEXTS + AWKWARD
    )


def test_an_export_that_takes_the_mean_is_read_back_without_that_layer(exported, published):
    ours, folder = exported("documents", "--model.pretrained", published("bert-mlm"), "--model.pooling=mean")
    again = load(folder)
    assert (again.config.pooling, again.config.core.layers) == ("mean", ours.config.core.layers)
    for name, weight in ours.network.encoder.state_dict().items():
        assert again.network.encoder.state_dict()[name].equal(weight)
    assert_same_answers(again, folder, TEXTS)


@slow
def test_a_text_classifier_from_scratch_as_a_modernbert(exported):
    flags = "core.positions=rotary core.activation=geglu core.first_norm=false embedding_norm=true head_norm=last"
    flags += " bigram_buckets=0"
    ours, folder = exported("documents", *(f"--model.{flag}" for flag in flags.split()))
    assert kind_of(folder) == "modernbert"
    assert_same_answers(ours, folder, TEXTS + AWKWARD)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dinov2-gated", ["--data.image_size=16"]),
        pytest.param("dinov2", ["--model.lora.rank=2"], marks=slow),
        pytest.param("vit", ["--data.image_size=20"], marks=slow),
        pytest.param(None, ["--model.stem=patch", "--model.core.positions=sinusoidal"], marks=slow),
    ],
)
def test_an_image_classifier(exported, published, name, flags):
    ours, folder = exported("images", *flags, *(["--model.pretrained", published(name)] if name else []))
    processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    images = [tiny.picture("red", size=(31, 17)), tiny.picture("blue", size=(19, 40)).convert("L")]
    assert_same_answers(ours, folder, images, image_processor=processor)
    assert hf.pipeline("image-classification", folder)(images[0])[0]["label"] == ours(images)[0]["label"]


LLAMA_LIKE = ["--model.core.positions=rotary", "--model.core.norm=rms", "--model.core.activation=swiglu"]


@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("llama", ["--model.lora.rank=2"], "llama"),
        (None, [], "gpt2"),
        pytest.param("gpt2", [], "gpt2", marks=slow),
        pytest.param("llama3", [], "llama", marks=slow),
        pytest.param("qwen2", [], "qwen2", marks=slow),
        pytest.param("qwen3", [], "qwen3", marks=slow),
        pytest.param(None, LLAMA_LIKE, "llama", marks=slow),
        pytest.param(None, [*LLAMA_LIKE, "--model.core.bias=false", "--model.core.qk_norm=true"], "qwen3", marks=slow),
    ],
)
def test_a_language_model(exported, published, name, flags, kind):
    ours, folder = exported("language_model", *flags, *(["--model.pretrained", published(name)] if name else []))
    assert kind_of(folder) == kind
    theirs, prompts = loaded_whole(hf.AutoModelForCausalLM, folder), ["one two", " 12 <|im_end|> rain"]
    prompts += [] if name else ["one </s>"]
    assert hf.AutoTokenizer.from_pretrained(folder)(prompts)["input_ids"] == ours.encode(prompts)
    ids = torch.tensor(ours.encode(prompts[:1]))
    parity.agree(ours.network(ids), theirs(ids).logits)
    ((written,),) = hf.pipeline("text-generation", folder)(prompts[:1], max_new_tokens=5, do_sample=False)
    assert written["generated_text"] == prompts[0] + ours(prompts[:1], max_new_tokens=5)[0]["continuation"]


T5_LIKE = ["--model.core.positions=relative", "--model.core.norm=rms", "--model.core.bias=false"]


@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("marian", [], "marian"),
        pytest.param("t5", [], "umt5", marks=slow),
        pytest.param("flan-t5", [], "umt5", marks=slow),
        pytest.param("t5", ["--model.lora.rank=2"], "t5", marks=slow),
        pytest.param(None, T5_LIKE, "t5", marks=slow),
        pytest.param(None, ["--model.core.norm_placement=post"], "marian", marks=slow),
    ],
)
def test_a_translator(exported, published, name, flags, kind):
    origin = ["--model.pretrained", published(name)] if name else []
    ours, folder = exported("translation", *flags, *origin, "--model.search.max_length=9")
    assert kind_of(folder) == kind
    theirs, tokenizer = loaded_whole(hf.AutoModelForSeq2SeqLM, folder), hf.AutoTokenizer.from_pretrained(folder)
    sources, control = ["one two three", "six"], ours.description.control
    batch = tokenizer(
        [f"{ours.description.prefix.strip()} {text}".strip() for text in sources], padding=True, return_tensors="pt"
    )
    assert torch.equal(batch["input_ids"], ours.description.batch(ours.encode(sources)))
    target = pad(ours.tokenizer.for_targets.encode(["eins zwei"] * 2), control, start=True)
    parity.agree(ours.network(batch["input_ids"], target), theirs(**batch, decoder_input_ids=target).logits)
    written = tokenizer.decode(theirs.generate(**batch), skip_special_tokens=True)
    assert [" ".join(text.split()) for text in written] == [result["translation"] for result in ours(sources)]


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ("images", "model.stem is convolutional, not patch"),
        ("documents", "model.bigram_buckets is 61, not 0"),
        ("translation", "model.core.norm_placement is pre, not post"),
        ("probes", "no model for the probes task"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(trained, tmp_path, task, named):
    assert named in refusal("export", trained(task), tmp_path / "theirs", "--format", "transformers")
    assert not (tmp_path / "theirs").exists()


@slow
@pytest.mark.parametrize("setting", ["window=3", "score_cap=5.0", "mixer=linear", "attention_sinks=true"])
def test_changed_attention_is_named_as_the_reason_for_carrying_code(configs, published, tmp_path, setting):
    flags = ("--model.pretrained", published("llama"), f"--model.core.{setting}", "--trainer.max_steps=1")
    triptych("train", "-c", configs["language_model"], *flags, "--run_dir", tmp_path / "run")
    said = triptych("export", tmp_path / "run", tmp_path / "theirs", "--format", "transformers").err
    assert f"llama: model.core.{setting.replace('=', ' is ')}, not " in said
    assert "auto_map" in json.loads((tmp_path / "theirs" / "config.json").read_bytes())
