import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support import tiny
from tests.support.commands import ROOT, logged, refusal, results, triptych
from triptych._support.places import PRESETS
from triptych.runs.config import parse_config
from triptych.storage.config_files import read_config


@pytest.mark.parametrize(
    ("task", "metric", "floor"),
    [("translation", "chrf", 70), ("documents", "accuracy", 0.85), ("images", "accuracy", 0.99)],
)
def test_each_task_learns_and_leaves_a_run_folder(trained, task, metric, floor):
    run = trained(task)
    stored = results(run)
    assert stored["metrics"][f"test/{metric}"] > floor
    assert {"format", "seed", "versions", "commit"} <= set(stored)
    assert set(stored["data"]["fingerprint"]) >= {"train", "validation", "test"}
    files = {file.relative_to(run).as_posix() for file in run.rglob("*")}
    assert {
        "config.yaml",
        "metrics.csv",
        "checkpoints/last.ckpt",
        "checkpoints/best.ckpt",
        "model/model.safetensors",
    } <= files
    assert "run_dir" not in yaml.safe_load((run / "config.yaml").read_bytes())


def test_the_best_checkpoint_is_the_one_tested(configs, tmp_path):
    """The test split repeats the validation split, whose labels are wrong, so training makes both worse."""
    rows = tiny.documents()
    wrong = [(text, rows[i - 1][1]) for i, (text, _) in enumerate(rows[:30])]
    for split, content in {"train": rows, "val": wrong, "test": wrong}.items():
        tiny.write_table(tmp_path / "data" / f"{split}.csv", content)
    flags = ("--data.path", tmp_path / "data", "--checkpoint.monitor", "loss", "--run_dir", tmp_path / "run")
    triptych("train", "-c", configs["documents"], *flags)
    losses = [row["validation/loss"] for row in logged(tmp_path / "run") if "validation/loss" in row]
    assert results(tmp_path / "run")["metrics"]["test/loss"] == pytest.approx(min(losses), abs=1e-6)
    assert min(losses) < losses[-1] - 0.1


@pytest.mark.parametrize("task", tiny.TASKS)
def test_a_stored_config_repeats_the_run_in_a_new_folder(configs, tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    triptych("train", "-c", configs[task], "--trainer.max_epochs", 1)
    (first,) = (tmp_path / "runs").iterdir()
    outcome = triptych("train", "--config", first / "config.yaml")
    (second,) = set((tmp_path / "runs").iterdir()) - {first}
    assert logged(second) == logged(first)
    following = shlex.split(outcome.out.splitlines()[-1].replace("\\", "/"))
    assert len(triptych(*following[following.index("predict") :]).out.splitlines()) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--model.core.widht 8",
            "model.core.widht is not a setting of the images task. Did you mean model.core.width?",
        ),
        ("--data photos/", "data is a section, and cannot be photos/: set a key in it, such as data.path"),
        ("--model.optimizer=muon", "model.optimizer.name"),
        ("--lr 0.1", "Did you mean model.optimizer.lr?"),
        ("--model.core.heads 5", "model.core.heads (5) must divide model.core.width (32)"),
        ("--model.patch_size 3", "model.patch_size (3) must divide the image size (8)"),
        ("--data.path nowhere", "nowhere does not exist"),
        ("--data.path some/file.csv", "some/file.csv does not exist"),
        ("--data.path someone/some-set", "cannot be loaded from the hub"),
        ("--model.core.layers many", "model.core.layers cannot be many: it takes int"),
        ("--model.core.positions odd", "'sinusoidal', 'learned'"),
        ("--model.core.heads 4 --model.core.key_value_heads 3", "key_value_heads (3) must divide"),
        ("--model.core.heads 16 --model.core.positions rotary", "must be a multiple of 4, not 2"),
        ("--data.batch_size 0", "data.batch_size must be at least 1"),
        ("--checkpoint.monitor bleu", "checkpoint.monitor must be one of"),
        ("--trainer.max_time 90", "days:hours:minutes:seconds"),
        ("--trainer.devices 0", "devices"),
        ("--trainer.val_check_interval 500", "val_check_interval"),
        ("--trainer.val_check_interval 0", "val_check_interval must be"),
        ("--trainer.val_check_interval 00:00:10:00", "val_check_interval must be"),
        ("--trainer.check_val_every_n_epoch 0", "must be at least 1"),
        ("--trainer.gradient_clip_val -1", "must be at least 0"),
        ("--trainer.limit_test_batches 0.01", "leaves none of the 1 test batches"),
        ("--trainer.precision transformer-engine", "In the trainer's settings"),
        ("--model.optimizer.muon_lr 0.1", "muon_lr has no effect"),
        ("--trainer.max_epochs -1 --trainer.max_time 00:00:01:00", "The schedule needs the run's length"),
        ("--config missing.yaml", "neither a file nor a preset"),
        ("--resume nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(configs, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("train", "-c", configs["images"], *flags.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  core:\n    haeds: 2", "Did you mean model.core.heads?"),
        ("model:\n  optimizer:\n    # lr: 0.1", "model.optimizer is empty"),
        ("model: 3", "model is a section"),
        ("wandb: false", "such as wandb.mode"),
        ("trainer: gpu", "such as trainer.accelerator"),
        ("data:\n  batch_size: 2\n  batch_size: 4", "line 3 is not valid YAML: batch_size is given twice"),
        ("model: [", "not valid YAML"),
        ("", "not a config"),
    ],
)
def test_a_mistake_in_a_config_file(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in refusal("train", "-c", "vit.yaml", "-c", tmp_path / "mine.yaml")


def test_a_section_without_keys_sets_nothing():
    preset = read_config(PRESETS / "vit.yaml")
    empty = [dict.fromkeys(["model", "data", "trainer", "wandb"]), {"model": {"core": None}, "data.augmentation": None}]
    assert parse_config([preset, *empty]).settings == parse_config([preset]).settings


def test_norwegian_is_not_false(tmp_path):
    (tmp_path / "mine.yaml").write_text("data:\n  source_lang: no\n  lowercase: yes\ntrainer:\n  max_time: 10:00:00:00")
    command = ("train", "-c", "translation.yaml", "--print_config")
    from_file = yaml.safe_load(triptych(*command, "-c", tmp_path / "mine.yaml").out)
    from_flags = triptych(
        *command, "--data.source_lang", "no", "--data.lowercase", "true", "--trainer.max_time", "10:00:00:00"
    )
    assert from_file == yaml.safe_load(from_flags.out)
    assert (from_file["data"]["source_lang"], from_file["trainer"]["max_time"]) == ("no", "10:00:00:00")


def test_the_working_directory_comes_before_the_presets(configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(configs["documents"], "vit.yaml")
    assert "task: documents" in triptych("train", "-c", "vit.yaml", "--print_config").out


@pytest.mark.parametrize(
    "flags",
    [
        "--trainer.fast_dev_run true",
        "--trainer.overfit_batches 2",
        "--trainer.limit_val_batches 0",
        "--trainer.limit_train_batches 0.5 --trainer.num_sanity_val_steps 1",
        "--trainer.enable_checkpointing false --trainer.enable_progress_bar false --trainer.logger false",
        "--trainer.callbacks LearningRateMonitor --trainer.profiler simple",
        "--trainer.precision bf16-true --trainer.reload_dataloaders_every_n_epochs 1",
    ],
)
def test_lightnings_own_flags_work(configs, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    triptych("train", "-c", configs["documents"], "--run_dir", "run", *flags.split())
    assert "test/accuracy" in results(tmp_path / "run")["metrics"]


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(path.name, marks=[pytest.mark.slow] * path.name.startswith(("bench", "finetune", "joint")))
        for path in sorted(PRESETS.glob("*.yaml"))
        if "path: sample:" in path.read_text()
    ],
)
@pytest.mark.slow
def test_every_preset_reads_its_sample(preset):
    """The other presets need the user's data or the hub, and have tests of their own."""
    offline = ["--model.pretrained=null"] * preset.startswith("finetune")
    (summary,) = triptych("data", "--config", preset, *offline, "--json").objects
    for part in summary.get("tasks", {"": summary}).values():
        assert min(part["splits"].values()) > (200 if preset.startswith("bench") else 1000)
        assert (part["skipped"], part["warnings"]) == (0, [])


def test_the_data_command_shows_what_was_read(configs, tmp_path):
    rows = [(i, text, f"[{label}]") for i, (text, label) in enumerate(tiny.documents())]
    path = tiny.write_table(tmp_path / "a.csv", rows, ["id", "Review", "Class"])
    shown = triptych("data", "-c", configs["documents"], "--data.path", path).out
    for fact in (
        "72 train, 9 validation (carved)",
        "text from 'Review'",
        "'id' ignored",
        "[weather]",
        "median",
        "0 test examples",
    ):
        assert fact in shown


def test_help_imports_no_torch():
    script = (
        "import sys, triptych.cli\ntry: triptych.cli.main(['--help'])\nexcept SystemExit: print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "src", text=True).endswith("False\n")
