import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from tests.support.reading import content, documents, language
from triptych import load
from triptych.storage.config_files import read_config, relocate_data


@pytest.mark.parametrize("task", tiny.TASKS)
def test_evaluating_a_run_repeats_its_test_scores(trained, task):
    (report,), stored = triptych("evaluate", trained(task), "--json").objects, results(trained(task))
    report["metrics"].pop("test/bits_per_byte", None)
    assert report["metrics"] == pytest.approx({k: v for k, v in stored["metrics"].items() if "test/" in k}, abs=1e-5)
    assert "test/top5_accuracy" not in report["metrics"]
    assert report["data"]["overlap"] == 0
    assert report["intervals"] or report["metrics"]["test/accuracy"] == 1
    for name, (low, high) in report["intervals"].items():
        assert low - 1e-6 <= report["metrics"][name] <= high + 1e-6
    assert "95% interval" in triptych("evaluate", trained(task)).out


def test_a_perfect_score_is_not_passed_off_as_certain(trained, tmp_path):
    texts = [f"text number {number}" for number in range(40)]
    labels = [answer["label"] for answer in load(trained("documents"))(texts)]
    rows = "".join(json.dumps({"text": t, "label": label}) + "\n" for t, label in zip(texts, labels, strict=True))
    (tmp_path / "easy.jsonl").write_text(rows, encoding="utf-8")
    outcome = triptych("evaluate", trained("documents"), "--data.path", tmp_path / "easy.jsonl", "--json")
    assert (outcome.objects[0]["metrics"]["test/accuracy"], outcome.objects[0]["intervals"]) == (1, {})
    assert "No interval is given for 'test/accuracy' and 'test/macro_f1'" in outcome.err
    assert "no certainty" in outcome.err
    assert "1.0000 to" not in triptych("evaluate", trained("documents"), "--data.path", tmp_path / "easy.jsonl").out
    one = ("deletion", trained("documents"), "--examples", 1, "--picture", tmp_path / "curves.png")
    assert not any("interval" in row for row in triptych(*one, "--json").objects[0]["orders"].values())
    assert "No interval is given" in triptych(*one).err


def test_bleu_and_chrf_match_the_sacrebleu_command_on_the_written_output(trained, tmp_path):
    for suffix, side in zip(("en", "de"), zip(*tiny.pairs(220)[150:], strict=True), strict=True):
        (tmp_path / f"news.{suffix}").write_text("".join(f"{line}.\n" for line in side), encoding="utf-8")
    (report,) = triptych("evaluate", trained("translation"), "--data.path", tmp_path, "--json").objects
    triptych("predict", trained("translation"), tmp_path / "news.en", "--output", tmp_path / "output.de")
    command = [sys.executable, "-m", "sacrebleu", "news.de", "-i", "output.de", "-m", "bleu", "chrf", "-w", "6", "-b"]
    expected = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert [report["metrics"]["test/bleu"], report["metrics"]["test/chrf"]] == pytest.approx(expected, abs=1e-5)
    assert 0 < expected[0] < 100


def test_new_data_gets_baselines_mistakes_and_a_picture(trained, configs, tmp_path):
    rows = [*tiny.documents(130)[90:], ("rain storm snow", "food")]
    path = tiny.write_table(tmp_path / "new.csv", rows, ["Body", "Class"])
    command = ("evaluate", trained("documents"), "--data.path", path, "--json", "--picture", tmp_path / "matrix.png")
    (report,) = triptych(*command).objects
    linear = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    linear.fit(*zip(*content(documents(configs["documents"].with_name("texts.csv")), "train"), strict=True))
    assert report["baselines"]["tfidf_linear"]["test/accuracy"] == linear.score(*zip(*rows, strict=True))
    assert report["baselines"]["majority"]["test/accuracy"] == 15 / 41
    assert [(row["label"], row["examples"]) for row in report["per_class"]] == [
        ("food", 15),
        ("sport", 13),
        ("weather", 13),
    ]
    assert (report["mistakes"][0]["place"], report["mistakes"][0]["predicted"]) == (f"{path}, line 42", ["weather"])
    assert Image.open(tmp_path / "matrix.png").width > 300
    tiny.write_table(path, [("rain", "sky")])
    assert "new.csv, line 2: the label 'sky'" in refusal(*command)


def test_labels_in_another_case_score_the_same(trained, tmp_path):
    def scores(spelling):
        path = tiny.write_table(tmp_path / "new.csv", [(text, spelling(label)) for text, label in tiny.documents(40)])
        command = ("evaluate", trained("documents"), "--data.path", path, "--json", "--picture", tmp_path / "m.png")
        return triptych(*command, "--no_baseline").objects

    assert scores(str.upper) == scores(str)


def test_new_images_of_one_class(trained, tmp_path):
    tiny.write_images(tmp_path / "new", 3, 100, ["red"])
    command = (
        "evaluate",
        trained("images"),
        "--data.path",
        tmp_path / "new",
        "--json",
        "--picture",
        tmp_path / "m.png",
    )
    assert triptych(*command).objects[0]["confusion_matrix"]["counts"] == [[0, 0, 0], [0, 0, 0], [0, 0, 3]]


def test_a_mistaken_image_is_named_with_its_folder(trained, tmp_path):
    tiny.write_images(tmp_path / "new", 1, 100, ["red"])
    (image,) = (tmp_path / "new" / "red").rename(tmp_path / "new" / "blue").iterdir()
    outcome = triptych("evaluate", trained("images"), "--data.path", tmp_path / "new", "--picture", tmp_path / "m.png")
    assert str(image.relative_to(tmp_path / "new")) in outcome.out


def test_changed_or_missing_training_data_is_noticed(configs, tmp_path):
    path, run = tiny.write_table(tmp_path / "a.csv", tiny.documents()), tmp_path / "run"
    triptych("train", "-c", configs["documents"], "--data.path", path, "--run_dir", run, "--trainer.max_steps", 1)
    tiny.write_table(path, tiny.documents(99))
    assert "has changed since the run" in refusal("evaluate", run)
    moved = shutil.move(path, tmp_path / "b.csv")
    assert "a.csv does not exist" in refusal("evaluate", run)
    outcome = triptych("evaluate", run, "--data.path", moved, "--json")
    assert "The TF-IDF baseline is left out" in outcome.err
    assert "overlap with the model's training examples is unknown" in outcome.err
    assert outcome.objects[0]["data"]["overlap"] is None


@pytest.mark.parametrize("task", tiny.TASKS)
def test_training_examples_among_the_scored_ones_are_counted(trained, task):
    data = results(run := trained(task))["data"]
    outcome = triptych("evaluate", run, "--data.path", data["path"], "--json")
    assert outcome.objects[0]["data"]["overlap"] == data["splits"]["train"]
    assert f"{data['splits']['train']} of these {sum(data['splits'].values())}" in outcome.err


def test_another_case_or_spacing_is_still_an_overlap(trained, tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [(text.upper().replace(" ", "  "), y) for text, y in tiny.documents()])
    (report,) = triptych("evaluate", trained("documents"), "--data.path", path, "--json", "--no_baseline").objects
    assert report["data"]["overlap"] == results(trained("documents"))["data"]["splits"]["train"]


def test_no_output_replaces_an_image_that_a_table_names_or_the_training_data(configs, trained, tmp_path):
    tiny.picture("red").save(tmp_path / "a.png")
    table = tiny.write_table(tmp_path / "a.csv", [("a.png", "red")], ("image", "label"))
    assert "no earlier figure" in refusal(
        "evaluate", trained("images"), "--data.path", table, "--picture", tmp_path / "a.png"
    )
    training, run = tiny.write_table(tmp_path / "b.csv", tiny.documents()), tmp_path / "run"
    triptych("train", "-c", configs["documents"], "--data.path", training, "--trainer.max_steps", 1, "--run_dir", run)
    assert "the run's training data" in refusal("predict", run, "-o", training, stdin="rain")


def test_training_text_is_recognised_when_it_is_cut_at_other_places(trained, tmp_path):
    def overlap(text):
        (tmp_path / "text.txt").write_text(text)
        return triptych("evaluate", run, "--data.path", tmp_path / "text.txt", "--json").objects[0]["data"]["overlap"]

    run = trained("language_model")
    data = language(results(run)["data"]["path"])
    passage = data.corpus.take("input", data.corpus.splits["train"][:1])[0]
    assert overlap(f"A heading\n{passage[100:900]}") == 1
    assert overlap("\n".join(reversed(passage.splitlines()))) == 0


def test_a_moved_run_that_is_named_like_its_data_does_not_take_itself_for_it(configs, tmp_path):
    tiny.write_table((data := tmp_path / "old/tickets") / "train.csv", tiny.documents())
    flags = "--data.path", data, "--run_dir", tmp_path / "old/runs/tickets", "--trainer.max_steps", 1
    triptych("train", "-c", configs["documents"], *flags)
    run = (tmp_path / "old").rename(tmp_path / "new") / "runs/tickets"
    triptych("train", "--resume", run, "--trainer.max_steps", 2)
    assert results(run)["data"]["path"] == str(tmp_path / "new/tickets")


def test_scores_with_an_option_say_so_and_keep_the_runs_own_picture(trained, tmp_path):
    run = shutil.copytree(trained("images"), tmp_path / "run")
    own = (run / "confusion.png").read_bytes()
    assert triptych("evaluate", run, "--average_flips", "--json").objects[0]["options"] == {"average_flips": True}
    assert (run / "confusion.png").read_bytes() == own
    assert (run / "confusion-average_flips.png").is_file()


@pytest.mark.slow
def test_a_project_that_has_moved_finds_its_data(configs, tmp_path):
    path, run = tiny.write_table(tmp_path / "old/data/a.csv", tiny.documents()), tmp_path / "old/runs/a"
    triptych("train", "-c", configs["documents"], "--data.path", path, "--run_dir", run, "--trainer.max_steps", 1)
    before = triptych("evaluate", run, "--json").objects[0]
    project = (tmp_path / "old").rename(tmp_path / "new")
    run, path = project / "runs/a", project / "data/a.csv"
    relocate_data(settings := {"data": {"documents": read_config(run / "config.yaml")["data"]}}, run)
    assert settings["data"]["documents"]["path"] == str(path)
    tiny.write_table(project / "runs/data/a.csv", tiny.documents(60))  # Nearer, but not the run's.
    (after,) = triptych("evaluate", run, "--json").objects
    assert (after["metrics"], after["baselines"]) == (before["metrics"], before["baselines"])
    for command in ("heads", "deletion"):
        assert triptych(command, run, "--examples", 2, "--json").objects[0]["data"]["path"] == str(path)
    (run / "results.json").unlink()  # As in a run that has not finished.
    assert triptych("evaluate", run, "--json").objects[0]["data"]["path"] == str(path)


def test_a_moved_run_that_monitors_top_5_accuracy_of_three_classes_resumes(configs, tmp_path):
    flags = ("--data.path", tiny.write_images(tmp_path / "old/pictures", 5), "--checkpoint.monitor", "top5_accuracy")
    triptych("train", "-c", configs["images"], *flags, "--run_dir", tmp_path / "old/run", "--trainer.max_steps", 1)
    run = (tmp_path / "old").rename(tmp_path / "new") / "run"
    assert "the loss picks the best" in triptych("train", "--resume", run, "--trainer.max_steps", 2).err
    assert (results(run)["training"]["steps"], results(run)["data"]["path"]) == (2, str(tmp_path / "new/pictures"))
    assert not any("top5" in name for name in results(run)["metrics"])
