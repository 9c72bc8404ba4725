import shutil
import zipfile

import pytest
import safetensors.torch

import triptych
from tests.support.commands import refusal
from tests.support.commands import triptych as command
from triptych.training.module import TaskModule

slow = pytest.mark.slow
MISMATCH = "does not match its checksum"


def damage(file, place=None):
    """Changes one bit, which no reader would notice by itself."""
    content = bytearray(file.read_bytes())
    content[len(content) * 3 // 4 if place is None else place] ^= 1
    file.write_bytes(content)


def damage_checkpoint(file):
    with zipfile.ZipFile(file) as archive:
        tensor = max((info for info in archive.infolist() if "/data/" in info.filename), key=lambda own: own.file_size)
        damage(file, file.read_bytes().index(archive.read(tensor), tensor.header_offset))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained("documents"), tmp_path / "run")


def test_a_runs_damaged_weights_are_refused_and_then_restored(run):
    expected = triptych.load(run)(["rain"])
    damage(run / "model" / "model.safetensors")
    error = refusal("predict", run, stdin="rain")
    assert f"model.safetensors {MISMATCH}. `triptych train --resume {run}` restores it." in error
    command("train", "--resume", run)
    assert triptych.load(run)(["rain"]) == [pytest.approx(expected[0])]


def test_weights_without_a_checksum_still_open(run):
    expected, file = triptych.load(run)(["rain"]), run / "model" / "model.safetensors"
    file.write_bytes(safetensors.torch.save(safetensors.torch.load(file.read_bytes())))
    assert triptych.load(run)(["rain"]) == expected


def test_a_damaged_checkpoint_is_refused(run):
    damage_checkpoint(last := run / "checkpoints" / "last.ckpt")
    assert "last.ckpt is damaged" in refusal("train", "--resume", run, "--trainer.max_epochs=9")
    with pytest.raises(triptych.InputError, match=MISMATCH):
        TaskModule.load_from_checkpoint(last)


@pytest.mark.parametrize(
    ("name", "flags", "file"),
    [
        ("bert", [], "model.safetensors"),
        ("bert", [], "original_tokenizer.zip"),
        ("bert", ["--format=transformers"], "model.safetensors"),
        pytest.param("bert", ["--format=onnx", "--int8"], "model.onnx", marks=slow),
        pytest.param("gpt2", ["--format=ctranslate2"], "ctranslate2/model.bin", marks=slow),
    ],
)
def test_a_damaged_export_is_refused(published, tmp_path, name, flags, file):
    command("export", published(name), tmp_path / "out", *flags)
    damage(tmp_path / "out" / file)
    assert f"{file} {MISMATCH}" in refusal("predict", tmp_path / "out", stdin="rain")


@slow
def test_the_damaged_base_of_a_lora_run_is_never_trained_on(published, configs, tmp_path):
    origin, run = shutil.copytree(published("gpt2"), tmp_path / "origin"), tmp_path / "run"
    flags = "--model.pretrained", origin, "--model.lora.rank=2", "--trainer.max_steps=2", "--run_dir", run
    command("train", "-c", configs["language_model"], *flags)
    damage(run / "origin" / "model.safetensors")
    assert "stands in for it" in command("train", "--resume", run, "--trainer.max_steps=3").err
    shutil.rmtree(origin)
    assert MISMATCH in refusal("train", "--resume", run, "--trainer.max_steps=4")
