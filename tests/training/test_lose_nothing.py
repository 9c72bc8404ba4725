"""A run replaces no file of the user's, and what it stores is mended or named when it is damaged."""

import errno
import json
import os
import shutil

import pytest

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from triptych.data.cache import cached_folder
from triptych.errors import InputError
from triptych.storage.run_folder import RunFolder

BRIEF = ("--trainer.max_steps", 1)


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {folder / name: f"my {name}".encode() for name in names}


def contents(files):
    return {file: file.read_bytes() for file in files if file.is_file()}


def test_a_corpus_named_like_the_runs_examples_is_kept(configs, tmp_path):
    (corpus := tmp_path / "examples.txt").write_text(tiny.counting())
    command = ("train", "-c", configs["language_model"], "--data.path", corpus, "--run_dir", tmp_path, *BRIEF)
    for _ in range(2):
        assert triptych(*command).out.rstrip().endswith("examples_2.txt")
        assert corpus.read_text() == tiny.counting()


def test_files_from_before_a_run_and_from_between_its_parts_are_kept(configs, tmp_path):
    names = ("examples/1.png", "attention/step-0000001.png", "checkpoints/mine.ckpt", "origin/config.json")
    mine = plant(tmp_path, *names)
    triptych("train", "-c", configs["images"], "--run_dir", tmp_path, "--panels.examples", 1, *BRIEF)
    mine |= plant(tmp_path, "confusion.png", "examples_2/3.png")
    for steps in (2, 3):
        triptych("train", "--resume", tmp_path, "--trainer.max_steps", steps, "--panels.examples", 0)
    assert contents(mine) == mine
    assert sorted(path.name for path in tmp_path.glob("confusion*")) == ["confusion.png", "confusion_2.png"]
    assert len(list((tmp_path / "examples_3").iterdir())) == 4


def test_a_run_that_starts_again_sets_aside_what_it_would_replace(trained, configs, tmp_path):
    mine = plant(tmp_path, "model/config.json", "checkpoints/best.ckpt")
    shutil.copy(trained("documents") / "config.yaml", tmp_path)
    kept = tmp_path / "checkpoints" / "replaced-1"
    assert f"is kept in {kept}" in triptych("train", "--resume", tmp_path, *BRIEF).err
    assert {file: (kept / file.relative_to(tmp_path)).read_bytes() for file in mine} == mine


@pytest.mark.parametrize("has_started", [False, True])
def test_a_file_that_the_run_cannot_do_without_is_refused(trained, configs, tmp_path, has_started):
    names = ["metrics.csv", "results.json", "attention", ".lock"]
    names += [] if has_started else ["model/config.json", "checkpoints/best.ckpt"]
    for number, name in enumerate(names):
        mine = plant(folder := tmp_path / str(number), name)
        if has_started:
            shutil.copy(trained("documents") / "config.yaml", folder)
        error = refusal("train", "-c", configs["documents"], "--trainer.max_epochs", 8, "--run_dir", folder)
        assert name.split("/")[0] in error
        assert contents(mine) == mine


@pytest.mark.parametrize("inside", [".", "runs/first"])
def test_a_run_inside_the_data_folder_is_not_data(configs, tmp_path, inside):
    flags = ("-c", configs["images"], "--data.path", tiny.write_images(tmp_path))
    before = triptych("data", *flags, "--json").objects
    triptych("train", *flags, "--run_dir", tmp_path / inside, *BRIEF)
    assert triptych("data", *flags, "--json").objects == before


@pytest.mark.parametrize("command", ["deletion", "heads"])
def test_a_default_picture_replaces_only_an_earlier_one(trained, tmp_path, command):
    run = shutil.copytree(trained("documents"), tmp_path / "run")
    mine = plant(run, f"{command}.png")
    for examples in (2, 3):
        triptych(command, run, "--examples", examples)
    assert contents(mine) == mine
    assert len(list(run.glob(f"{command}*"))) == 2


def flip_a_late_byte(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


DAMAGE = [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2), flip_a_late_byte]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path))
    builds = []

    def build(folder):
        builds.append(plant(folder, "a.arrow", "b.json"))

    whole = contents(cached_folder("key", build).iterdir())
    for file in whole:
        damage(file)
        assert contents(cached_folder("key", build).iterdir()) == whole
    cached_folder("key", build)
    assert len(builds) == 1 + len(whole)


def test_a_cache_that_cannot_be_written_is_named_and_unreadable_data_is_not(configs, tmp_path, monkeypatch):
    def failing(*cause):
        def build(folder):
            raise OSError(*cause)

        return build

    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"No space left.*TRIPTYCH_CACHE"):
        cached_folder("key", failing(errno.ENOSPC, "No space left"))
    with pytest.raises(PermissionError):
        cached_folder("key", failing(errno.EACCES, "Permission denied", str(tmp_path / "mine.csv")))
    monkeypatch.setenv("TRIPTYCH_CACHE", str(configs["documents"] / "cache"))
    assert "TRIPTYCH_CACHE" in refusal("data", "-c", configs["documents"])


def test_damaged_results_get_one_line_and_the_way_out_works(trained, tmp_path):
    run = shutil.copytree(trained("documents"), tmp_path / "run")
    whole = results(run)
    shapes = [[], {}, None, *(whole | {key: [1]} for key in ("metrics", "training", "data", "attention", "signatures"))]
    for text in (*map(json.dumps, shapes), "", json.dumps(whole)[:99]):
        (run / "results.json").write_text(text)
        with pytest.raises(InputError, match="is damaged"):
            RunFolder(run).read_results()
    for command in (["train", "--resume", run], ["evaluate", run], ["export", run, tmp_path / "out"], ["heads", run]):
        assert "results.json is damaged" in refusal(*command)
    (run / "results.json").unlink()
    triptych("train", "--resume", run)
    assert results(run)["metrics"] == whole["metrics"]


@pytest.mark.parametrize(
    ("task", "name", "damage"),
    [
        ("documents", ".", shutil.rmtree),
        ("documents", "model.safetensors", flip_a_late_byte),
        ("documents", "tokenizer.json", DAMAGE[1]),
        ("joint", "images/config.json", os.unlink),
    ],
)
def test_resuming_restores_a_finished_runs_model_with_its_calibration(trained, tmp_path, task, name, damage):
    run = shutil.copytree(trained(task), tmp_path / "run")
    whole = contents((run / "model").rglob("*"))
    assert "restored" not in triptych("train", "--resume", run).err
    damage(run / "model" / name)
    assert "restored" in triptych("train", "--resume", run).err
    assert contents((run / "model").rglob("*")) == whole


def test_the_restored_model_is_the_average_at_the_best_step(configs, tmp_path):
    flags = ("--model.optimizer.average_decay", 0.9, "--trainer.limit_val_batches", 1, "--trainer.max_epochs", 2)
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, *flags)
    whole = contents((tmp_path / "model").iterdir())
    shutil.rmtree(tmp_path / "model")
    triptych("train", "--resume", tmp_path)
    assert contents((tmp_path / "model").iterdir()) == whole
    for name in ("model", "checkpoints"):
        shutil.rmtree(tmp_path / name)
    assert "no whole checkpoint" in refusal("train", "--resume", tmp_path)
