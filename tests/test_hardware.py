"""Machines with an NVIDIA GPU, made of a stand-in nvidia-smi, a PCI folder and torch's own reports."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.support.commands import refusal, results, triptych
from triptych._support import hardware
from triptych.errors import InputError
from triptych.runs.config import parse_config
from triptych.runs.trainer import build_trainer
from triptych.storage.config_files import read_config

needs_a_shell = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
OLD_DRIVER = "echo 'Tesla T4, 535.104.05'"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(smi="exit 127", card=None, built_for="13.0", vendor="0x10de"):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        (device := tmp_path / "pci" / "0000").mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text("0x030200\n")
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        moved, list_folder = {Path("/sys/bus/pci/devices"): device.parent}, Path.iterdir
        monkeypatch.setattr(Path, "iterdir", lambda folder: list_folder(moved.get(folder, folder)))
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: card is not None)
        if card:
            monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
            monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number=None: card)
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda number=None: "card")

    return make


@needs_a_shell
@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"smi": OLD_DRIVER}, "Tesla T4. It was built for CUDA 13.0, and the driver is 535.104.05: update"),
        ({"smi": OLD_DRIVER, "built_for": None}, "built without CUDA"),
        ({"smi": "echo 'NVIDIA-SMI has failed'; exit 9"}, "its driver does not answer"),
        ({"card": (7, 0)}, "no kernels for this machine's card, of compute capability 7.0"),
        ({"card": (10, 0)}, "no kernels"),
        ({"card": (8, 9)}, None),
        ({"card": (13, 0)}, None),
        ({"smi": "echo 'No devices were found'; exit 6"}, None),
        ({"vendor": "0x8086"}, None),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, facts, cause):
    machine(**facts)
    found = hardware.why_gpu_is_unusable()
    assert found is None if cause is None else cause in found


@needs_a_shell
def test_a_gpu_that_is_hidden_on_purpose_is_no_fault(machine, monkeypatch):
    machine(OLD_DRIVER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.why_gpu_is_unusable() is None


@needs_a_shell
def test_commands_say_first_that_they_fall_back_to_the_cpu_and_refuse_if_cuda_was_asked_for(machine, configs, tmp_path):
    machine(OLD_DRIVER)
    run = tmp_path / "run"
    command = "train", "-c", configs["documents"], "--trainer.max_steps=1", "--run_dir", run
    assert "Tesla T4" in refusal(*command, "--trainer.accelerator=cuda")
    assert triptych(*command, "--trainer.accelerator=auto").err.startswith("warning: torch ")
    assert results(run)["training"]["accelerator"] == "cpu"
    assert "Tesla T4" in refusal("predict", run, "--device=cuda", stdin="a")
    assert "Tesla T4" in triptych("predict", run, stdin="a").err
    assert "Tesla T4" not in triptych("predict", run, "--device=cpu", stdin="a").err + triptych(*command).err


@needs_a_shell
@pytest.mark.parametrize("accelerator", ["auto", "cpu"])
def test_an_old_driver_is_noticed_though_nvml_lists_its_card(machine, configs, monkeypatch, accelerator):
    is_available = torch.cuda.is_available  # torch's own, over a driver that answers NVML and not CUDA.
    machine(OLD_DRIVER)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    assert torch.cuda.is_available()
    assert trainer_of(configs, f"--trainer.accelerator={accelerator}").strategy.root_device.type == "cpu"
    assert not torch.cuda.is_available()


def trainer_of(configs, *flags):
    return build_trainer(parse_config([read_config(configs["documents"])], list(flags)).trainer)


@needs_a_shell
def test_the_warning_counts_the_cpu_processes_that_take_the_gpus_place(machine, configs):
    machine(OLD_DRIVER)
    flags = "--trainer.accelerator=auto", "--trainer.devices=4", "--checkpoint.monitor=nothing"  # It stops there.
    assert "Training on 4 CPU processes" in triptych("train", "-c", configs["documents"], *flags, check=False).err


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, None), (False, "gloo")])
def test_gpus_without_nccl_use_gloo_and_refuse_fsdp2(machine, configs, monkeypatch, has_nccl, backend):
    machine(card=(8, 0))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    flags = "--trainer.accelerator=auto", "--trainer.devices=2"
    strategy = trainer_of(configs, *flags).strategy
    assert (strategy.root_device.type, strategy.process_group_backend) == ("cuda", backend)
    if not has_nccl:
        with pytest.raises(InputError, match=r"without NCCL.*use ddp"):
            trainer_of(configs, *flags, "--trainer.strategy=fsdp2")


def switches():
    backends = torch.backends
    return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32


@pytest.mark.parametrize("own", ["highest", "high", "medium"])
@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_covers_products_and_convolutions_and_restores_the_callers_choice(own, allowed):
    with hardware.tf32(False):  # It undoes this test's own change.
        torch.set_float32_matmul_precision(own)
        before = switches()
        with hardware.tf32(allowed):
            assert switches() == ("high" if allowed else "highest", allowed, allowed)
            assert torch.backends.cudnn.conv.fp32_precision == ("tf32" if allowed else "ieee")
        assert switches() == before


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_full_precision_on_a_gpu_turns_off_torchs_default_tf32_convolutions():
    assert switches() == ("highest", False, True)
    with hardware.full_precision(torch.device("cuda")):
        assert switches() == ("highest", False, False)
