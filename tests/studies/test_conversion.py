"""`triptych convert`, on tiny models."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import triptych as api
from tests.support import tiny
from tests.support.commands import ROOT, refusal, results, triptych
from triptych.storage.config_files import read_config

SHORT = "--layer_steps=2", "--trainer.max_steps=2", "--trainer.val_check_interval=2", "--wandb.mode=disabled"
WEIGHTLESS = """
from triptych.core import Mixer

class Scaling(Mixer):
    def forward(self, x, visibility, *, state=None):
        return 0.1 * x
"""


def data_of(config):
    return read_config(config)["data"]["path"]


@pytest.fixture(scope="module")
def original(configs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    flags = "--model.core.layers=3", "--model.core.positions=rotary", "--model.core.key_value_heads=1"
    triptych("train", "-c", configs["language_model"], *flags, "--model.core.dropout=0", "--run_dir", folder)
    return folder


@pytest.mark.slow
def test_converting_mends_the_swap_and_keeps_the_layer_that_is_missed_most(configs, original, tmp_path):
    command = "convert", original, "--model.core.mixer=mamba2", "--data.path", data_of(configs["language_model"])
    command += "--keep=1", "--layer_steps=40", "--trainer.max_steps=20", "--trainer.val_check_interval=20"
    command += "--data.batch_tokens=240", "--data.max_held_out=5000", "--wandb.mode=disabled", "--json"
    (report,) = triptych(*command, "--run_dir", tmp_path).objects
    mixers = [own["mixer"] for own in report["layers"]]
    worst = max(report["layers"], key=lambda own: own["damage"])["layer"]
    assert mixers == ["softmax" if layer == worst else "mamba2" for layer in range(3)]
    start, before = (api.load(folder, "cpu").network.decoder.blocks[worst] for folder in (tmp_path / "start", original))
    torch.testing.assert_close(start.state_dict(), before.state_dict(), rtol=0, atol=0)

    swapped = api.evaluate(original, {"model.core.mixer": mixers})
    losses = {side: own["metrics"]["loss"] for side, own in report["models"].items()}
    assert losses["original"] == pytest.approx(swapped["unchanged"]["test/loss"])
    assert losses["converted"] == pytest.approx(api.evaluate(tmp_path)["metrics"]["test/loss"])
    assert losses["converted"] - losses["original"] < 0.25 * swapped["differences"]["test/loss"]["difference"]
    assert report["differences"]["loss"]["difference"] == pytest.approx(losses["converted"] - losses["original"])

    finished = results(tmp_path)
    (tmp_path / "layers" / "model" / "model.safetensors").write_bytes(b"cut short")
    again = triptych(*command, "--run_dir", tmp_path)
    assert (results(tmp_path), again.objects[0]["differences"]) == (finished, report["differences"])
    assert again.err.count("To train it further") == 1  # That flag reaches the last stage alone.


@pytest.mark.slow
def test_a_classifier_keeps_its_columns_and_its_fit_and_its_folder_takes_no_other_conversion(configs, tmp_path):
    rows = [(text, "nothing to go by", label) for text, label in tiny.documents(400)]
    data = "--data.path", tiny.write_table(tmp_path / "rows.csv", rows, ("subject", "text", "label"))
    old, new = tmp_path / "old", tmp_path / "new"
    reading = "--data.text_column=subject", "--data.split_seed=3"
    triptych("train", "-c", configs["documents"], *data, *reading, "--run_dir", old)
    command = "convert", old, "--model.core.mixer=linear", *data, *SHORT
    # At this rate, the fit is worse than no fit.
    (report,) = triptych(*command, "--layer_lr=1", "--run_dir", new, "--json").objects
    assert report["models"]["original"]["metrics"]["loss"] == pytest.approx(results(old)["metrics"]["test/loss"], 1e-3)
    assert [results(folder)["training"]["best_step"] for folder in (new / "layers", new)] == [2, 2]
    assert report["damage_examples"] == results(new)["data"]["splits"]["validation"]

    def files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    before = files()
    assert "differs in --layer_lr" in refusal(*command, "--run_dir", new)
    assert "holds another run" in refusal(*command, "--run_dir", old)
    assert files() == before
    shutil.rmtree(old)
    triptych("train", "-c", configs["documents"], *data, *reading, "--seed_everything=9", "--run_dir", old)
    assert "differs in MODEL's weights" in refusal(*command, "--layer_lr=1", "--run_dir", new)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "mixer"),
    [
        ("llama", "language_model", f"{ROOT}/examples/retention.py:Retention"),
        ("gpt2", "language_model", "[gated_delta,softmax]"),
        ("bert", "documents", "gated_delta"),
    ],
)
def test_a_published_model_becomes_an_ordinary_run(configs, published, tmp_path, name, task, mixer):
    flags = "--model.core.mixer", mixer, "--data.path", data_of(configs[task]), "--run_dir", tmp_path
    shown = triptych("convert", published(name), *flags, *SHORT).out
    assert "paired difference" in shown
    assert ("decoding state" in shown) == (task == "language_model")
    assert api.load(tmp_path, "cpu", trust_code=True)(["one two"])


@pytest.mark.slow
def test_an_image_classifier_is_converted_and_compared_with_itself(configs, tmp_path):
    triptych("train", "-c", configs["images"], "--data.augmentation.flip=true", "--run_dir", tmp_path / "old")
    settings = {"model.core.mixer": "linear", "data.path": data_of(configs["images"]), "wandb.mode": "disabled"}
    settings |= {"trainer.max_steps": 2, "trainer.val_check_interval": 2}
    report = api.convert(tmp_path / "old", settings, tmp_path / "new", layer_steps=2)
    for side, folder in {"original": "old", "converted": "new"}.items():
        expected = results(tmp_path / folder)["metrics"]
        assert report["models"][side]["metrics"]["loss"] == pytest.approx(expected["test/loss"], rel=1e-4)
    assert api.load(tmp_path / "new", "cpu").description.trained_with_flips


@pytest.mark.slow
@pytest.mark.parametrize(("way", "length"), [("windows", 12), ("ends", 12), ("truncate", 1100)])
def test_a_classifier_goes_on_reading_long_documents_as_it_did(configs, tmp_path, way, length):
    rows = [(f"{'so ' * (length - 4)}{text}", label) for text, label in tiny.documents(200)]
    data = "--data.path", tiny.write_table(tmp_path / "rows.csv", rows)
    reading = f"--data.long_documents={way}", f"--data.max_length={length}", "--trainer.max_steps=4"
    triptych("train", "-c", configs["documents"], *data, *reading, "--run_dir", old := tmp_path / "old")
    command = "convert", old, "--model.core.mixer=linear", *data, *SHORT, "--run_dir", tmp_path / "new", "--json"
    (report,) = triptych(*command).objects
    assert report["models"]["original"]["metrics"]["loss"] == pytest.approx(results(old)["metrics"]["test/loss"], 1e-5)
    converted = api.load(tmp_path / "new", "cpu").description
    assert (converted.long_documents, converted.max_length) == (way, length)


@pytest.mark.slow
def test_a_language_model_that_is_fitted_on_short_windows_keeps_its_positions(configs, published, tmp_path):
    flags = "--model.core.mixer=[linear,softmax]", "--data.path", data_of(configs["language_model"]), *SHORT
    command = "convert", published("gpt2"), *flags, "--data.max_length=8", "--run_dir", tmp_path / "run", "--json"
    (report,) = triptych(*command).objects
    original, converted = (api.load(place, "cpu") for place in (published("gpt2"), tmp_path / "run"))
    tables = [model.network.embedding.positions.table for model in (original, converted)]
    assert torch.equal(*tables)
    assert report["models"]["original"]["parameters"] == sum(own.numel() for own in original.network.parameters())
    longest = len(tables[0])
    assert (converted.context(), converted.context(longest)) == (8, longest)
    assert api.evaluate(tmp_path / "run", {"data.max_length": longest})["metrics"]["test/loss"] > 0

    triptych("export", tmp_path / "run", tmp_path / "export", "--format=transformers")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    tokens = torch.arange(3, 3 + longest)[None] % converted.description.vocabulary_size
    torch.testing.assert_close(exported(tokens).logits, converted.network(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["language_model", "documents"])
def test_a_mixer_without_weights_goes_straight_to_the_second_stage(configs, tmp_path, task):
    (tmp_path / "mine.py").write_text(WEIGHTLESS)
    triptych("train", "-c", configs[task], "--model.core.layers=2", "--run_dir", old := tmp_path / "old")
    mixer = f"{tmp_path / 'mine.py'}:Scaling"
    flags = "--model.core.mixer", mixer, "--keep=1", "--data.path", data_of(configs[task]), *SHORT
    done = triptych("convert", old, *flags, "--model.optimizer.pretrained_lr=1e-3", "--run_dir", tmp_path / "new")
    assert "no weights to fit" in done.err
    assert "has no effect" not in done.err
    assert sorted(api.load(tmp_path / "new", "cpu", trust_code=True).config.core.mixer)[1] == "softmax"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "task"), [("bert-mlm", "documents"), ("vit-base", "images")])
def test_an_encoder_learns_its_own_features_and_one_probe_scores_both(configs, published, tmp_path, name, task):
    command = "convert", published(name), "--model.core.mixer=linear", "--data.path", data_of(configs[task]), *SHORT
    command += "--trainer.max_steps=30", "--trainer.val_check_interval=30", "--run_dir", tmp_path, "--json"
    (report,) = triptych(*command).objects
    original, probe, start, converted = (
        api.load(place, "cpu") for place in (published(name), tmp_path / "probe", tmp_path / "start", tmp_path)
    )
    inputs = [text for text, _ in tiny.documents()] if task == "documents" else list(map(tiny.picture, tiny.COLOURS))
    wanted = original.embed(inputs)
    torch.testing.assert_close(probe.embed(inputs), wanted)
    torch.testing.assert_close(converted.network.head.state_dict(), probe.network.head.state_dict(), rtol=0, atol=0)
    assert (converted.embed(inputs) - wanted).norm() < (start.embed(inputs) - wanted).norm()
    assert results(tmp_path / "probe")["data"]["fingerprint"] == results(tmp_path)["data"]["fingerprint"]
    expected = api.evaluate(tmp_path / "probe")["metrics"]["test/loss"]
    assert report["models"]["original"]["metrics"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert triptych(*command).objects[0]["differences"] == report["differences"]


@pytest.mark.slow
def test_a_classifier_is_converted_on_texts_without_labels(configs, tmp_path):
    old, texts = tmp_path / "old", tmp_path / "texts.txt"
    columns = "--data.text_column=text", "--data.label_column=label"
    triptych("train", "-c", configs["documents"], *columns, "--run_dir", old)
    texts.write_text("".join(f"{text}\n" for text, _ in tiny.documents(400)))
    flags = "--model.core.mixer=linear", "--data.path", texts, "--data.labelled_by", old, "--run_dir", tmp_path / "new"
    done = triptych("convert", old, *flags, *SHORT, "--json")
    assert done.objects[0]["models"]["original"]["metrics"]["accuracy"] == 1
    assert done.objects[0]["labelled_by"] == str(old)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "has these mixers already"),
        (["--model.core.mixer=gla", "--keep=3"], "--keep must be from 0 to 2"),
        (["--model.core.mixer=[gla,softmax]", "--keep=1"], "give one --model.core.mixer"),
        (["--model.core.mixer=gla", "--model.teacher=other"], "convert's own to set"),
        (["--model.core.mixer=gla", "--model.lora.rank=2"], "takes no --model.lora.rank"),
        (["--model.core.mixer=gla", "--model.frozen_layers=all"], "would freeze the new layers"),
        (["--model.core.mixer=gla", "--model.core.window=4"], "model.core.window has no effect"),
        (["--model.core.mixer=gla", "--keep=1", "--model.core.window=4"], "would change layer 0"),
        (["--model.core.mixer=[gla,softmax]", "--model.core.short_convolution=2"], "would change layer 1"),
    ],
)
def test_a_conversion_that_makes_no_sense_is_refused(configs, original, tmp_path, flags, cause):
    data = "--data.path", data_of(configs["language_model"])
    assert cause in refusal("convert", original, *data, *flags, "--run_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_second_stages_rate_follows_the_size_of_the_weights_unless_it_is_given(configs, published, tmp_path):
    def rate(model, folder, *flags):
        flags += "--model.core.mixer=linear", "--data.path", data_of(configs["language_model"]), *SHORT
        triptych("convert", model, *flags, "--run_dir", tmp_path / folder)
        return read_config(tmp_path / folder / "config.yaml")["model"]["optimizer"]["lr"]

    shutil.copytree(published("gpt2"), model := tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for size in (0.01, 0.2):
        matrices = {name: weight * size / weight.std() for name, weight in weights.items() if weight.ndim == 2}
        save_file(weights | matrices, model / "model.safetensors")
        assert rate(model, str(size)) == pytest.approx(6e-4 * size, rel=0.05)
    assert rate(model, "given", "--model.optimizer.lr=0.002") == 0.002
