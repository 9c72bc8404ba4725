"""Exports that run on another library, through the commands. The oracle is the run that they came from."""

import json
import pickle
import re
import shutil

import numpy as np
import onnx
import pytest
import torch

from tests.cli.test_export import INPUTS
from tests.support import tiny
from tests.support.commands import refusal, triptych
from triptych import load

FORMATS = {
    "translation": ["--format", "ctranslate2"],
    "language_model": ["--format", "ctranslate2"],
    "documents": ["--format", "onnx", "--int8"],
    "images": ["--format", "onnx", "--int8"],
}
TASKS = [pytest.param(task, marks=[pytest.mark.slow] * (task != "language_model")) for task in FORMATS]


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder, messages = tmp_path_factory.mktemp("engines"), {}

    def export(task):
        if task not in messages:
            messages[task] = triptych("export", trained(task), folder / task, *FORMATS[task]).err
        return folder / task, messages[task]

    return export


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_an_export_reports_its_agreement_and_scores_as_its_run_does(trained, exported, configs, task):
    folder, message = exported(task)
    (agreement,) = re.findall(r"^On validation data, .*% of \d\d?\d? .* equal the original's.", message)
    assert agreement in (folder / "README.md").read_text(encoding="utf-8")
    assert pickle.loads(pickle.dumps(model := load(folder)))(INPUTS[task]) == model(INPUTS[task])
    assert not hasattr(model, "network")
    assert not list(folder.rglob("*.safetensors"))
    path = json.loads((trained(task) / "results.json").read_bytes())["data"]["path"]
    expected, found = (
        triptych(
            "evaluate", model, "--data.path", path, "--json", *["--beam_size=1"] * (task == "translation")
        ).objects[0]["metrics"]
        for model in (trained(task), folder)
    )
    assert found == pytest.approx(expected, rel=0.02, abs=0.01)


@pytest.mark.slow
def test_beam_search_gives_the_runs_translations_and_scores(trained, exported):
    text = "one two three\n\nsix five. two\n"
    expected, found = (
        triptych("predict", model, "--json", "--n_best", 2, "--length_penalty", 0.6, stdin=text).objects
        for model in (trained("translation"), exported("translation")[0])
    )
    for ours, theirs in zip(expected, found, strict=True):
        assert (theirs["translation"], len(theirs["n_best"])) == (ours["translation"], len(ours["n_best"]))
        assert theirs["score"] == pytest.approx(ours["score"], abs=1e-3)


@pytest.mark.parametrize("task", TASKS[2:])
def test_a_classifier_in_int8_is_close_in_probabilities_and_embeddings(trained, exported, task):
    original, model = load(trained(task), "cpu"), load(folder := exported(task)[0])
    options = {"long_documents": "windows"} if task == "documents" else {"average_flips": True}
    expected, found = (each([*INPUTS[task], ""], **options) for each in (original, model))
    assert found == [each | {"probability": pytest.approx(each["probability"], abs=0.03)} for each in expected]
    assert torch.cosine_similarity(model.embed(INPUTS[task]), original.embed(INPUTS[task])).min() > 0.99
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(folder / "model.onnx").graph.initializer]
    assert sum(weight.size for weight in weights if weight.itemsize == 1) >= 4 * 32 * 32 + 2 * 32 * 48
    alone = model([*INPUTS[task], ""], batch_size=1, **options)
    np.testing.assert_allclose(*([each["probability"] or 0 for each in side] for side in (alone, found)), atol=0.01)


def test_the_agreement_is_the_share_of_equal_results(trained, tmp_path):
    sources = [source for source, _ in tiny.pairs(200)[150:]]
    (given := tmp_path / "inputs.txt").write_text("\n".join(["", *sources]))
    flags = "--format=ctranslate2", "--int8", "--compare_on", given
    message = triptych("export", trained("translation"), tmp_path / "out", *flags).err
    ours, theirs = (load(model)(sources) for model in (trained("translation"), tmp_path / "out"))
    equal = sum(a["translation"] == b["translation"] for a, b in zip(ours, theirs, strict=True))
    assert f"On the given inputs, {equal / 50:.1%} of 50 translations equal" in message


@pytest.mark.slow
@pytest.mark.parametrize("task", ["translation", "documents"])
def test_several_threads_give_the_results_of_one_in_order(exported, task):
    inputs = [text for text, _ in (tiny.pairs if task == "translation" else tiny.documents)(70)]
    expected, threads = load(exported(task)[0])(inputs), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert load(exported(task)[0])(inputs) == expected
    finally:
        torch.set_num_threads(threads)


def test_a_poor_agreement_is_a_warning(trained, tmp_path, monkeypatch):
    from triptych.export import ctranslate2

    convert = ctranslate2.decoder_spec

    def broken(*arguments, **options):
        spec = convert(*arguments, **options)
        spec.projection.weight = spec.projection.weight[::-1].copy()
        return spec

    monkeypatch.setattr(ctranslate2, "decoder_spec", broken)
    given = tiny.write_table(tmp_path / "inputs.csv", tiny.pairs(20), ("en", "de"))
    outcome = triptych(
        "export", trained("translation"), tmp_path / "out", *FORMATS["translation"], "--compare_on", given
    )
    assert re.search(r"warning: On the given inputs, \d\.\d% of 20 translations equal", outcome.err)


def test_an_export_of_characters_that_only_writes_spaces_is_warned_of(tmp_path, monkeypatch):
    from triptych.export import ctranslate2

    words = np.random.default_rng(0).choice(["one", "two", "three", "four"], 3000)
    (text := tmp_path / "text.txt").write_text(" ".join(words))
    model = "--model.core.width=32", "--model.core.layers=1", "--trainer.max_steps=100", "--trainer.precision=32"
    data = f"--data.path={text}", "--data.tokens=characters", "--data.max_length=32", "--data.batch_tokens=128"
    triptych("train", "--config=language-model.yaml", *model, *data, "--run_dir", run := tmp_path / "run")
    assert load(run)(["one two"], temperature=0, max_new_tokens=1)[0]["continuation"] == " "
    convert, ((_, space, _),) = ctranslate2.decoder_spec, load(run).tokenizer.encode(["o e"])

    def broken(*arguments, **options):
        spec = convert(*arguments, **options)
        spec.projection.bias = 100 * np.eye(len(spec.projection.weight), dtype=np.float32)[space]
        return spec

    monkeypatch.setattr(ctranslate2, "decoder_spec", broken)
    outcome = triptych("export", run, tmp_path / "out", *FORMATS["language_model"], "--compare_on", text)
    assert re.search(r"warning: On the given inputs, [123]\d\.\d% of 256", outcome.err)


def test_a_language_model_is_compared_by_its_tokens_over_the_whole_text(trained):
    from triptych.tasks.language_model.engine import EngineLanguageModel

    model = load(trained("language_model"), "cpu")
    texts = [" ".join(source for source, _ in tiny.pairs(200))[:1300], "", "один 二 three 🙂"]
    opening, room = model.description.opening, min(64, model.description.max_length - len(model.description.opening))
    prompts = [opening + ids[:end][-room:] for ids in model.tokenizer.encode(texts) for end in range(1, len(ids) + 1)]
    assert 256 < len(prompts) < 512  # Here a whole-number step would leave out the end.
    spaced = [prompts[n * (len(prompts) - 1) // 255] for n in range(256)]
    expected = [model.network(torch.tensor([prompt]))[0, -1].argmax().item() for prompt in spaced]
    found = EngineLanguageModel.answers_to_compare(model, texts)
    assert [tokens[0] if tokens else model.description.control.end for tokens in found] == expected
    assert len(set(expected)) > 1


def test_blank_inputs_are_passed_over_and_few_comparisons_are_called_few(trained, tmp_path):
    (given := tmp_path / "inputs.txt").write_text("\n" * 300 + "one two\n")
    flags = *FORMATS["language_model"], "--compare_on", given
    message = triptych("export", trained("language_model"), tmp_path / "out", *flags).err
    assert re.search(r"100.0% of \d likeliest next tokens equal the original's. So few say little.", message)


def test_a_model_without_data_is_compared_on_a_shipped_sample(published, tmp_path):
    assert (
        "On a shipped sample, 100.0% of 256 likeliest next tokens"
        in triptych("export", published("gpt2"), tmp_path, *FORMATS["translation"]).err
    )


@pytest.mark.parametrize("task", TASKS[::2])
def test_what_needs_the_network_is_refused(exported, configs, tmp_path, task):
    folder, data = exported(task)[0], configs[task].parent
    table = f"{data}/{'pairs' if task == 'translation' else 'texts'}.csv"
    for command in (
        ["attend", folder, "one two", "-o", tmp_path / "page.html"],
        ["lens", folder, "one two"],
        ["heads", folder, "--data.path", table],
        ["evaluate", folder, "--data.path", table, "--model.core.window", 2],
        ["export", folder, tmp_path / "again"],
        ["train", "--config", configs[task], "--model.pretrained", folder, "--run_dir", tmp_path / "run"],
    ):
        assert "use the model that it was exported from" in refusal(*command), command
    assert "runs on the CPU" in refusal("predict", folder, "--device", "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("task", "file"), [("translation", "ctranslate2/model.bin"), ("documents", "model.onnx")])
def test_a_damaged_export_is_refused(exported, tmp_path, task, file):
    folder = shutil.copytree(exported(task)[0], tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes()[:999])
    assert "is damaged" in refusal("predict", folder, stdin="one")
    (folder / file).unlink()
    assert f"{file} is missing" in refusal("predict", folder, stdin="one")


def test_options_that_do_not_fit_are_refused(trained, tmp_path):
    for task, flags, message in (
        ("documents", ["--format", "ctranslate2"], "use --format onnx"),
        ("translation", ["--format", "onnx", "--int8"], "use --format ctranslate2"),
        ("documents", ["--int8"], "--int8 needs"),
        ("documents", ["--format", "onnx", "--compare_on", "texts.txt"], "--compare_on needs"),
        ("translation", ["--format", "ctranslate2", "--compare_on", tmp_path / "none.txt"], "none.txt"),
    ):
        assert message in refusal("export", trained(task), tmp_path / "out", *flags)
        assert not (tmp_path / "out").exists()
