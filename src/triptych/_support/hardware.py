"""Explains why torch cannot use an NVIDIA GPU, and controls whether it may round fp32 to TF32."""

import os
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NO_DEVICES = 6
"""nvidia-smi exits with this code when the driver works but grants no GPU, as in a cluster's CPU job."""
_BUILDS = "https://pytorch.org/get-started/locally/"


def stop_trusting_nvml() -> None:
    """Makes torch ask CUDA itself whether it is available. Call it only in a process that will not fork to train.

    Importing Lightning sets this variable, as does a study's launcher. torch then only counts the cards, which keeps
    forks usable but overlooks a driver that is too old.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


def why_gpu_is_unusable() -> str | None:
    """Returns the cause and the remedy if this machine has an NVIDIA GPU that torch cannot use, and otherwise None."""
    stop_trusting_nvml()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or torch.version.hip:
        return None
    with warnings.catch_warnings(action="ignore"):  # torch's own advice takes many lines.
        return _missing_kernels() if torch.cuda.is_available() else _driver_fault()


def _missing_kernels() -> str | None:
    """Detects a GPU that this torch build has no kernels for. torch calls it available, and then fails on first use."""
    built = [(kind, int(code.rstrip("af"))) for kind, code in (arch.split("_") for arch in torch.cuda.get_arch_list())]
    capabilities = [torch.cuda.get_device_capability(number) for number in range(torch.cuda.device_count())]
    for major, minor in capabilities:
        # Machine code serves later cards of its own generation, and PTX serves all later cards.
        if any(code <= 10 * major + minor and (kind == "compute" or code // 10 == major) for kind, code in built):
            return None
    if not built or not capabilities:
        return None
    return (
        f"torch {torch.__version__} has no kernels for this machine's {torch.cuda.get_device_name(0)}, of compute "
        f"capability {'.'.join(map(str, capabilities[0]))}: install a build that has them, from {_BUILDS}."
    )


def _driver_fault() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10, check=False)
        code, (card, _, driver) = done.returncode, done.stdout.partition("\n")[0].rpartition(", ")
    except (OSError, subprocess.TimeoutExpired):
        code, card, driver = 1, "", ""
    if code or not card:
        if code == _NO_DEVICES or not _has_nvidia_card():
            return None
        return (
            "This machine has an NVIDIA GPU, but its driver does not answer: install or reload the driver until "
            "nvidia-smi lists the GPU, and start a container with --gpus all."
        )
    start = f"torch {torch.__version__} cannot use this machine's {card}"
    if torch.version.cuda is None:
        return f"{start}, since it was built without CUDA: install a CUDA build, from {_BUILDS}."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        start += f" with CUDA_VISIBLE_DEVICES={visible}"
    return (
        f"{start}. It was built for CUDA {torch.version.cuda}, and the driver is {driver}: update the driver, or "
        f"install a build for the CUDA version that nvidia-smi shows, from {_BUILDS}."
    )


def _has_nvidia_card() -> bool:
    """Looks for the card by its PCI vendor and class, which Linux shows even without a driver."""
    try:
        found = [[(device / name).read_text() for name in ("vendor", "class")] for device in _PCI_DEVICES.iterdir()]
    except OSError:
        return False
    return any(vendor.startswith("0x10de") and kind.startswith("0x03") for vendor, kind in found)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 in matrix products and in cuDNN, whose convolutions use it by default."""
    backends: Any = torch.backends
    on_cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [(operation, operation.fp32_precision) for operation in [*on_cuda, backends.mkldnn.matmul]]
    # torch has older and newer switches, and refuses to read the older ones if the two disagree. So both are set,
    # and the older ones are inferred from the newer.
    products, convolutions = before[0][1] == "tf32", before[1][1] == "tf32"
    level = "highest" if not products else "medium" if before[-1][1] == "bf16" else "high"
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed
    for operation in on_cuda:
        operation.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level)
        backends.cudnn.allow_tf32 = convolutions
        for operation, precision in before:
            operation.fp32_precision = precision


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autocast and TF32 within the block, whatever the caller has turned on."""
    with torch.autocast(device.type, enabled=False), tf32(False) if device.type == "cuda" else nullcontext():
        yield
