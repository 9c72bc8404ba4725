"""A run never validates or tests on what a run before it was trained on."""

import random
import shutil
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from tests.support.reading import content
from tests.support.stored import STORED
from triptych.runs.config import parse_config
from triptych.storage.config_files import read_config
from triptych.storage.run_folder import RunFolder


def data_of(run):
    return parse_config([read_config(run / "config.yaml")]).build_data(RunFolder(run))


def data_after(origin, config, *flags):
    return parse_config([read_config(config)], [f"--model.pretrained={origin}", *flags]).build_data()


def inputs(data, *splits):
    return {bytes(given) if hasattr(given, "shape") else given for split in splits for given in _inputs(data, split)}


def _inputs(data, split):
    return [example.input for example in data.examples(data.corpus.splits[split])]


@pytest.mark.parametrize("task", tiny.TASKS)
def test_another_seed_holds_out_nothing_that_was_trained_on(task, trained, configs):
    data = data_after(trained(task), configs[task], "--data.split_seed=5")
    assert all(len(rows) for rows in data.corpus.splits.values())
    assert not inputs(data, "validation", "test") & inputs(data_of(trained(task)), "train")


@pytest.mark.slow
def test_a_grandparent_counts_after_it_and_its_data_are_gone(configs, tmp_path):
    rows, origin, seen = tiny.documents(240), [], set()
    for name, part in {"first": rows[:90], "second": rows[90:180]}.items():
        path = tiny.write_table(tmp_path / f"{name}.csv", part)
        command = "train", "--config", configs["documents"], "--data.path", path, "--trainer.max_steps", 1
        triptych(*command, *origin, "--run_dir", tmp_path / name)
        origin = ["--model.pretrained", tmp_path / name]
        seen |= inputs(data_of(tmp_path / name), "train")
    triptych("export", tmp_path / "second", tmp_path / "export")
    shutil.rmtree(tmp_path / "first"), (tmp_path / "first.csv").unlink()
    path = tiny.write_table(tmp_path / "all.csv", [(text.upper(), label) for text, label in rows])
    for origin in ("second", "second/model", "export"):
        data = data_after(tmp_path / origin, configs["documents"], f"--data.path={path}")
        assert not {text.lower() for text in inputs(data, "validation", "test")} & seen
        assert data.summary["splits"] == {"train": 192, "validation": 24, "test": 24}


def test_an_export_holds_no_hashes_and_is_refused_where_they_are_not(trained, configs, tmp_path, monkeypatch):
    triptych("export", trained("documents"), tmp_path / "export")
    assert not list((tmp_path / "export").glob("*.npz"))
    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "another"))
    command = "data", "--config", configs["documents"], "--model.pretrained", tmp_path / "export"
    assert "--data.allow_seen true" in refusal(*command)
    triptych(*command, "--data.allow_seen", "true")


def test_the_datas_own_test_split_loses_what_was_trained_on(trained, configs, tmp_path):
    seen, new = content(data_of(trained("documents")), "train"), tiny.documents(200)[90:]
    tiny.write_table(tmp_path / "train.csv", new[20:])
    tiny.write_table(tmp_path / "test.csv", seen[:10] + new[:20])
    data = data_after(trained("documents"), configs["documents"], f"--data.path={tmp_path}")
    assert content(data, "test") == sorted(new[:20])


def test_data_that_was_all_trained_on_is_refused_unless_that_is_allowed(trained, configs, tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", content(data_of(trained("documents")), "train"))
    command = "data", "--config", configs["documents"], "--model.pretrained", trained("documents"), "--data.path", path
    assert "--data.allow_seen true" in refusal(*command)
    assert triptych(*command, "--data.allow_seen", "true", "--json").objects[0]["splits"]["test"] == 6


@pytest.mark.parametrize(("column", "flags"), [("patient_id", []), ("bed", ["--data.group_column=bed"])])
def test_new_notes_of_a_patient_who_was_trained_on_are_not_held_out(configs, tmp_path, column, flags):
    def table(name, rows):
        rows = [(i % 90, f"p{i % 90} {text}", label) for i, (text, label) in enumerate(rows)]
        return tiny.write_table(tmp_path / name, rows, [column, "text", "label"])

    rows, run = tiny.documents(180), tmp_path / "run"
    command = "train", "--config", configs["documents"], "--trainer.max_steps", 1, "--run_dir", run
    triptych(*command, *flags, "--data.path", table("a.csv", rows[:90]))
    data = data_after(run, configs["documents"], f"--data.path={table('b.csv', rows[90:])}")
    held, seen = inputs(data, "validation", "test"), inputs(data_of(run), "train")
    assert held and not {text.split()[0] for text in held} & {text.split()[0] for text in seen}


def test_a_translator_in_the_other_direction_is_not_tested_on_the_same_pairs(trained, configs):
    flags = "--data.source_lang=de", "--data.target_lang=en"
    held = content(data_after(trained("translation"), configs["translation"], *flags), "validation", "test")
    assert held and not {pair[::-1] for pair in held} & set(content(data_of(trained("translation")), "train"))


@pytest.mark.parametrize("words_in_a_line", [8, 100_000])
def test_running_text_is_recognised_where_it_is_cut_elsewhere(configs, tmp_path, words_in_a_line):
    chance, run = random.Random(0), tmp_path / "run"
    words = [f"w{chance.randrange(10**9)}" for _ in range(9000)]

    def text(name, words):
        lines = (words[start : start + words_in_a_line] for start in range(0, len(words), words_in_a_line))
        (tmp_path / name).write_text("\n".join(map(" ".join, lines)))
        return tmp_path / name

    command = "train", "--config", configs["language_model"], "--trainer.max_steps", 1, "--run_dir", run
    triptych(*command, "--data.path", text("a.txt", words[1000:5000]))
    data = data_after(run, configs["language_model"], f"--data.path={text('b.txt', words)}")
    held, seen = (set(" ".join(own).split()) for own in (inputs(data, "test"), inputs(data_of(run), "train")))
    assert len(held & seen) < 0.03 * len(held)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_older_format_is_read_again_to_find_what_it_trained_on(version, configs, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED / f"format-{version}", tmp_path / "stored"))
    data = data_after(folder / "documents", configs["documents"])
    assert not inputs(data, "validation", "test") & inputs(data_of(folder / "documents"), "train")
    (folder / "data" / "texts.csv").unlink()
    for origin in (folder / "documents", shutil.copytree(folder / "documents" / "model", tmp_path / "copy")):
        assert "--data.allow_seen true" in refusal(
            "data", "--config", configs["documents"], "--model.pretrained", origin
        )


def test_an_export_of_a_published_model_has_seen_nothing(published, configs, tmp_path):
    triptych("export", published("bert"), tmp_path / "export")
    assert data_after(tmp_path / "export", configs["documents"]).summary["seen_by_ancestors"] == 0


def test_a_new_run_from_an_older_runs_config_takes_todays_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-2", tmp_path / "stored"))
    triptych("train", "--config", "documents/config.yaml", "--trainer.max_steps", 1, "--run_dir", "new")
    assert read_config(tmp_path / "stored" / "new" / "config.yaml")["data"]["rules"] == 3
    triptych("train", "--config", "documents/config.yaml", "--data.rules", 2, "--run_dir", "again")
    assert results(Path("again"))["data"]["fingerprint"] == results(Path("documents"))["data"]["fingerprint"]
