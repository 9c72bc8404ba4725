import shutil

import pytest
import torch
import transformers as hf
import yaml
from torch.testing import assert_close

from tests.support import mishaps, parity, tiny
from tests.support.commands import ROOT, checkpoint, logged, refusal, results, triptych
from tests.support.published import reference
from triptych import load
from triptych._support.places import PRESETS
from triptych.runs.config import parse_config
from triptych.storage.config_files import read_config

ORIGINS = {"documents": "bert-mlm", "images": "vit", "translation": "t5", "language_model": "gpt2"}
INPUTS = {"documents": "rain", "images": tiny.picture("red"), "translation": "one", "language_model": "one"}
UNTRAINED = ("--model.optimizer.lr", 0, "--trainer.max_steps", 1)


def fine_tune(config, origin, run, *flags):
    triptych("train", "-c", config, "--model.pretrained", origin, "--run_dir", run, *flags)
    return load(run)


@pytest.mark.parametrize(
    "task",
    [
        "documents",
        *(pytest.param(task, marks=pytest.mark.slow) for task in ("images", "language_model", "translation")),
    ],
)
def test_a_fine_tuned_run_learns_resumes_and_predicts_without_its_origin(
    configs, published, tmp_path, monkeypatch, task
):
    origin = shutil.copytree(published(ORIGINS[task]), tmp_path / "origin")
    command = ("train", "-c", configs[task], "--model.pretrained", origin, "--model.optimizer.pretrained_lr", 0.005)
    command += ("--data.validation_fraction", 0.3)  # The loss of a handful of examples would be mostly noise.
    command += ("--trainer.max_epochs", 10 if task == "documents" else 3)
    triptych(*command, *mishaps.FLAGS, "--run_dir", tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", mishaps.at(2, "sigterm")["MISHAP"])
        assert triptych(*command, *mishaps.FLAGS, "--run_dir", tmp_path / "parts", check=False).code == 143
    other = ("train", "-c", configs[task], "--model.pretrained", published(ORIGINS[task]))
    assert f"model.pretrained {origin} → " in refusal(*other, "--run_dir", tmp_path / "parts")
    shutil.rmtree(origin)
    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "empty"))
    triptych("train", "--resume", tmp_path / "parts", "--trust_code")
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    losses = [row["validation/loss"] for row in logged(tmp_path / "parts") if "validation/loss" in row]
    assert losses[-1] < 0.97 * losses[0]
    assert load(tmp_path / "parts")([INPUTS[task]]) == load(tmp_path / "whole")([INPUTS[task]])
    (report,) = triptych("evaluate", tmp_path / "parts", "--json").objects
    assert report["metrics"]["test/loss"] == pytest.approx(
        results(tmp_path / "whole")["metrics"]["test/loss"], abs=1e-5
    )


def test_training_starts_from_the_published_function(configs, published, tmp_path):
    """The head is kept, since the classes are the same, though in another order."""
    texts, original = ["rain and snow", "goal"], load(published("bert"))
    tuned = fine_tune(configs["documents"], published("bert"), tmp_path, *UNTRAINED)
    assert tuned.classes.labels != original.classes.labels
    order = [original.classes.index[label] for label in tuned.classes.labels]
    assert_close(tuned.logits(tuned.encode(texts)), original.logits(original.encode(texts))[:, order])


def test_a_head_is_kept_for_labels_in_another_case(configs, published, tmp_path):
    table = tiny.write_table(tmp_path / "loud.csv", [(text, label.upper()) for text, label in tiny.documents()])
    flags = ("--model.pretrained", published("bert"), "--data.path", table, "--run_dir", tmp_path / "run", *UNTRAINED)
    assert "with its own head" in triptych("train", "-c", configs["documents"], *flags).err
    tuned, original = (load(model)(["goal"], top_k=3)[0]["top_k"] for model in (tmp_path / "run", published("bert")))
    assert [entry["label"] for entry in tuned] == [entry["label"].upper() for entry in original]


def test_a_script_that_the_vocabulary_lacks_is_reported(configs, published, tmp_path):
    table = tiny.write_table(tmp_path / "pairs.csv", [(en, f"{de} їжа") for en, de in tiny.pairs()], ("en", "uk"))
    err = triptych(
        "data", "-c", configs["translation"], "--model.pretrained", published("t5"), "--data.path", table
    ).err
    assert "of the targets' tokens are characters that model.pretrained has no token for" in err
    assert (
        "no token for" not in triptych("data", "-c", configs["translation"], "--model.pretrained", published("t5")).err
    )


def test_positions_are_interpolated_as_transformers_does(configs, published, tmp_path):
    folder, images = published("vit"), [tiny.picture("red", size=(9, 30))]
    tuned = fine_tune(configs["images"], folder, tmp_path, "--data.image_size", 20, *UNTRAINED)
    processor = hf.ViTImageProcessorPil.from_pretrained(folder, size={"height": 20, "width": 20})
    expected = reference(folder).vit(**processor(images, return_tensors="pt"), interpolate_pos_encoding=True)
    parity.agree(tuned.embed(images), expected.last_hidden_state[:, 0])
    assert tuned.classes.labels == list(tiny.COLOURS)


@pytest.mark.parametrize(
    ("frozen", "still"),
    [("null", ()), (0, ("embedding",)), (1, ("embedding", "encoder.blocks.0")), ("all", ("embedding", "encoder"))],
)
def test_exactly_the_frozen_weights_stay(configs, published, tmp_path, frozen, still):
    flags = ("--model.frozen_layers", frozen, "--trainer.max_steps", 3, "--model.optimizer.name", "muon")
    tuned = fine_tune(configs["images"], published("vit"), tmp_path, *flags).network.state_dict()
    # A key's bias has no gradient, frozen or not.
    original = {n: w for n, w in load(published("vit")).network.state_dict().items() if not n.endswith("key.bias")}
    unchanged = {name for name, weight in original.items() if torch.equal(weight, tuned[name])}
    assert unchanged == {name for name in original if name.startswith(still)}


def test_each_layer_learns_at_its_rate(configs, published, tmp_path):
    """Adam's first step moves a weight by the learning rate itself."""
    rates = {"lr": 0.01, "pretrained_lr": 0.004, "layer_decay": 0.5, "weight_decay": 0, "warmup": 0}
    flags = (*(f"--model.optimizer.{name}={value}" for name, value in rates.items()), "--trainer.max_steps=1")
    flags += ("--model.probe_first=false",)  # Otherwise the start may be kept as the best model.
    tuned = fine_tune(configs["documents"], published("bert"), tmp_path, *flags).network.state_dict()
    original = load(published("bert")).network.state_dict()
    for name, rate in {
        "head.hidden.weight": 0.01,
        "encoder.blocks.1.feedforward.norm.weight": 0.002,
        "encoder.blocks.0.feedforward.sublayer.input.weight": 0.001,
        "embedding.tokens.weight": 0.0005,
    }.items():
        assert float((tuned[name] - original[name]).abs().max()) == pytest.approx(rate, rel=0.01)
    assert logged(tmp_path)[0]["train/learning_rate"] == 0.01


def test_an_earlier_run_is_a_starting_point_for_new_classes(configs, trained, tmp_path):
    rows = [(text, "outdoors" if label != "food" else "indoors") for text, label in tiny.documents()]
    flags = ("--data.path", tiny.write_table(tmp_path / "two.csv", rows), "--model.frozen_layers", "all")
    tuned = fine_tune(configs["documents"], trained("documents"), tmp_path / "run", *flags)
    assert torch.equal(tuned.embed(["goal team"]), load(trained("documents")).embed(["goal team"]))
    assert [result["label"] for result in tuned(["goal team", "bread soup"])] == ["outdoors", "indoors"]


def test_ones_own_attention_can_replace_a_published_models(configs, published, tmp_path):
    flags = ("--model.core.attention.source", f"{ROOT}/examples/sink_attention.py:SinkAttention", *UNTRAINED)
    command = ("train", "-c", configs["language_model"], "--model.pretrained")
    triptych(*command, published("gpt2"), "--run_dir", tmp_path / "first", *flags)
    assert "network.decoder.blocks.1.self_attention.sublayer.step.sink" in checkpoint(tmp_path / "first")["state_dict"]
    assert "--trust_code" in refusal(*command, tmp_path / "first")


@pytest.mark.parametrize(
    ("flags", "prefix"),
    [
        ((), "translate English to German: "),
        (("--data.source_lang", "de"), "translate German to English: "),
        (("--data.prefix", "six"), "six"),
    ],
)
def test_t5s_prefix_follows_the_languages(configs, published, flags, prefix):
    flags = ["--model.pretrained", str(published("t5")), *flags]
    data = parse_config([read_config(configs["translation"])], flags).build_data()
    assert data.description.prefix == prefix
    assert data.tokenizer.decode(data.sides[0].take([0])) == [f"{prefix.strip()} {data.corpus.take('input', [0])[0]}"]


@pytest.mark.parametrize(
    ("task", "origin", "flags", "message"),
    [
        ("documents", "bert", "--model.core.heads 2", "model.core.heads is 2, but"),
        ("documents", "bert", "--model.core.qk_norm true", "model.core.qk_norm is True, but"),
        ("documents", "bert", "--data.max_length 41", "reads at most 40"),
        ("documents", "bert", "--data.vocabulary_size 500", "data.vocabulary_size cannot be set"),
        ("documents", "bert", "--model.frozen_layers 3", "from 0 to 2, or all"),
        ("documents", "vit", "", "holds a model of the images task, and not of documents"),
        ("images", "vit", "--model.pooling mean", "left unused: 'embedding.leading'"),
        ("images", "vit", "--data.image_size 10", "must divide the image size"),
        ("language_model", "gpt2", "--model.frozen_layers all", "nothing to train"),
        ("documents", None, "--model.frozen_layers 1", "needs model.pretrained"),
    ],
)
def test_what_does_not_fit_is_refused_before_a_folder_is_made(
    configs, published, tmp_path, task, origin, flags, message
):
    start = ("--model.pretrained", published(origin)) if origin else ()
    assert message in refusal("train", "-c", configs[task], *start, *flags.split(), "--run_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("finetune-*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_preset_takes_a_step_from_another_model(configs, published, tmp_path, preset):
    task = read_config(preset)["task"]
    flags = ["--data.path", yaml.safe_load(configs[task].read_text())["data"]["path"], "--trainer.max_steps", 1]
    flags += ["--model.frozen_layers", 1, "--wandb.mode", "disabled", *["--data.image_size=8"] * (task == "images")]
    assert fine_tune(preset, published(ORIGINS[task]), tmp_path, *flags).config.core.width == 24
