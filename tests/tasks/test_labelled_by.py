"""`data.labelled_by`, against what `predict` says of the same inputs."""

import shutil
from dataclasses import replace

import pytest

import triptych as api
from tests.support import tiny
from tests.support.commands import ROOT, refusal, results, triptych
from tests.support.reading import content, documents, images, warnings
from triptych.errors import InputError
from triptych.models.loading import open_model
from triptych.storage.model_folder import write_model

TEXTS = [text for text, _ in tiny.documents(150)]


def answers(run, inputs):
    return sorted((item, own["label"]) for item, own in zip(inputs, api.load(run)(inputs), strict=True))


def as_lines(folder, texts=TEXTS):
    (path := folder / "texts.txt").write_text("".join(f"{text}\n" for text in texts), "utf-8")
    return path


def as_files(folder):
    for number, text in enumerate(TEXTS):
        (folder / f"{number}.txt").write_text(text, "utf-8")
    return folder


LAYOUTS = {
    "lines": as_lines,
    "files": as_files,
    "column": lambda folder: tiny.write_table(folder / "a.csv", zip(TEXTS), ["text"]),
    "ids": lambda folder: tiny.write_table(folder / "a.csv", enumerate(TEXTS), ["id", "text"]),
    "other labels": lambda folder: tiny.write_table(folder / "a.csv", [(text, "unsup") for text in TEXTS]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_texts_get_the_models_answers(trained, tmp_path, layout):
    data = documents(LAYOUTS[layout](tmp_path), labelled_by=str(run := trained("documents")))
    assert content(data) == answers(run, TEXTS)
    assert "scores measure agreement" in warnings(data)


def test_a_line_is_one_text_whatever_marks_it_holds(trained, tmp_path):
    texts = ["hi, rain", '"soup', *(text.replace(" ", ", ", 1) for text in TEXTS)]
    data = documents(as_lines(tmp_path, [*texts, "", "goal\tmatch"]), labelled_by=str(run := trained("documents")))
    assert [(" ".join(text.split()), label) for text, label in content(data)] == answers(run, [*texts, "goal match"])


@pytest.mark.parametrize("layout", ["lines", "files", "column", "ids"])
def test_data_without_labels_is_told_of_the_setting(tmp_path, layout):
    with pytest.raises(InputError, match=r"set --data\.labelled_by"):
        documents(LAYOUTS[layout](tmp_path)).prepare_data()


def test_pairs_for_a_model_of_single_texts_are_refused(trained, tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", zip(TEXTS, TEXTS[::-1], strict=True), ["premise", "hypothesis"])
    with pytest.raises(InputError, match="reads single texts"):
        documents(path, labelled_by=str(trained("documents"))).prepare_data()


def test_images_are_answered_at_the_models_size_and_a_class_that_it_never_picks_is_kept(trained, tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(40)]
    for number, file in enumerate(files):
        tiny.picture(["red", "blue"][number % 2], number).save(file)
    (tmp_path / "broken.png").write_bytes(b"no picture")
    options = {"labelled_by": str(run := trained("images")), "image_size": 4}
    with pytest.raises(InputError, match=r"broken\.png"):
        images(tmp_path, **options).prepare_data()
    data = images(tmp_path, **options, skip_bad=True)
    found = sorted(zip(data.corpus.stream("place"), (key for (key,) in data.corpus.stream("target")), strict=True))
    assert found == answers(run, list(map(str, files)))
    assert (data.description.classes.labels, data.summary["skipped"]) == (list(tiny.COLOURS), 1)
    assert data.description.classes.counts[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["number", "tags"])
def test_a_number_or_several_labels_are_answers_too(configs, tmp_path, kind):
    rows = [
        (text, len(text) / 7 if kind == "number" else label + ";the" * ("the" in text))
        for text, label in tiny.documents(300)
    ]
    flags = "--data.path", tiny.write_table(tmp_path / "a.csv", rows), "--run_dir", tmp_path / "run"
    triptych(
        "train",
        "-c",
        configs["documents"],
        *flags,
        "--data.label_separator=;" if kind == "tags" else "--data.regression=true",
    )
    found = dict(content(documents(as_lines(tmp_path), labelled_by=str(tmp_path / "run"))))
    for text, own in zip(TEXTS, api.load(tmp_path / "run")(TEXTS), strict=True):
        if kind == "number":
            assert float(found[text]) == pytest.approx(own["value"], abs=1e-4)
        else:
            assert found[text] == ";".join(sorted(own["labels"]))


@pytest.mark.slow
def test_a_student_is_scored_on_the_answers_or_on_real_labels_and_follows_no_changed_model(configs, trained, tmp_path):
    model, run = shutil.copytree(trained("documents"), tmp_path / "model"), tmp_path / "run"
    flags = "--data.path", as_lines(tmp_path), "--data.labelled_by", model
    triptych("train", "-c", configs["documents"], *flags, "--run_dir", run)
    assert api.evaluate(run)["metrics"] == pytest.approx(
        {k: v for k, v in results(run)["metrics"].items() if "test/" in k}
    )
    done = triptych("evaluate", run, "--json")
    assert "scores measure agreement" in done.err
    assert done.objects[0]["data"]["labelled_by"] == results(run)["data"]["labelled_by"] == str(model)
    wrong = tiny.write_table(tmp_path / "a.csv", [(text, "food") for text in TEXTS])
    assert api.evaluate(run, {"data.path": str(wrong)})["metrics"]["test/accuracy"] < 0.5
    shutil.rmtree(model)
    triptych("train", "-c", configs["documents"], "--trainer.max_steps=2", "--run_dir", model)
    assert "has changed since the run" in refusal("evaluate", run)


@pytest.mark.parametrize("option", [{"label_column": "label"}, {"regression": False}, {"exclude_classes": "food"}])
def test_a_setting_of_the_datas_own_labels_is_refused(option):
    with pytest.raises(InputError, match=r"which data\.labelled_by replaces"):
        documents("a.csv", labelled_by="run", **option)


@pytest.mark.slow
def test_reading_data_runs_no_code_of_the_models(configs, tmp_path):
    mixer = "--model.core.mixer", ROOT / "examples" / "retention.py:Retention"
    triptych("train", "-c", configs["documents"], *mixer, "--trainer.max_steps=1", "--run_dir", tmp_path / "run")
    with pytest.raises(InputError, match="has code of its own"):
        documents(as_lines(tmp_path), labelled_by=str(tmp_path / "run")).prepare_data()


@pytest.mark.parametrize("temperature", [0.7, 3.0])
def test_a_copy_of_the_labeller_is_as_sure_as_the_labeller(configs, tmp_path, temperature):
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path / "run")
    write_model(old := tmp_path / "old", replace(open_model(tmp_path / "run"), temperature=temperature))
    data = "--data.path", as_lines(tmp_path, [text for text, _ in tiny.documents(600)]), "--data.labelled_by", old
    still = "--model.pretrained", old, "--model.optimizer.lr=0", "--trainer.max_steps=1", "--data.min_validation=0"
    triptych("train", "-c", configs["documents"], *data, *still, "--run_dir", tmp_path / "new")
    assert api.load(tmp_path / "new").temperature == pytest.approx(temperature, rel=0.01)
