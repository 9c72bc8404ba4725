"""Detects damaged weights, which would otherwise load and quietly give other answers."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from triptych.errors import DamagedModelError

_KEY = "triptych_crc32"
_BLOCK = 1 << 20


def pack_tensors(tensors: dict[str, Tensor], **metadata: str) -> bytes:
    """Serialises tensors as safetensors with their checksum inside, so that no crash can separate the two."""
    return safetensors.torch.save(tensors, metadata | {_KEY: _tensor_checksum(tensors)})


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Reads safetensors, or a pickle of tensors only. A file without a checksum is taken as it is."""
    if file.suffix == ".safetensors":
        tensors = safetensors.torch.load_file(file)
        with safetensors.safe_open(file, "pt") as opened:
            expected = (opened.metadata() or {}).get(_KEY)
        if expected is not None and expected != _tensor_checksum(tensors):
            raise _mismatch(file.parent, file.name)
        return tensors
    return torch.load(file, map_location="cpu", weights_only=True)


def require_whole_archive(file: Path) -> None:
    """Verifies the checksums in the zip file that `torch.save` writes, since `torch.load` checks none of them."""
    if zipfile.is_zipfile(file):
        try:
            with zipfile.ZipFile(file) as archive:
                # torch.serialization.set_crc32_options can turn them off.
                is_whole = not any(entry.CRC for entry in archive.infolist()) or archive.testzip() is None
        # A damaged archive fails in many ways.
        except Exception:
            is_whole = False
        if not is_whole:
            raise _mismatch(file.parent, file.name)


def file_checksums(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Returns the checksums of files that cannot hold their own, keyed by their paths within `folder`."""
    return {file.relative_to(folder).as_posix(): _file_checksum(file) for file in sorted(files)}


def require_file(folder: Path, name: str) -> None:
    if not (folder / name).is_file():
        raise DamagedModelError(f"{folder} is damaged: {name} is missing.")


def require_whole_files(folder: Path, checksums: Mapping[str, str]) -> None:
    for name, expected in checksums.items():
        require_file(folder, name)
        if _file_checksum(folder / name) != expected:
            raise _mismatch(folder, name)


def _tensor_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _file_checksum(file: Path) -> str:
    checksum = 0
    with file.open("rb") as opened:
        while block := opened.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _mismatch(folder: Path, name: str) -> DamagedModelError:
    return DamagedModelError(f"{folder} is damaged: {name} does not match its checksum.")
