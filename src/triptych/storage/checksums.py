"""Telling stored weights from damaged ones, which would still load and quietly give other answers."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from triptych.errors import require

_KEY = "triptych_crc32"
_BLOCK = 1 << 20


def pack_tensors(tensors: dict[str, Tensor], **metadata: str) -> bytes:
    """A safetensors file that holds its own checksum, so that no crash can part the two."""
    return safetensors.torch.save(tensors, metadata | {_KEY: _tensor_checksum(tensors)})


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Reads safetensors, or a pickle of tensors only. A file without a checksum is taken as it is."""
    if file.suffix == ".safetensors":
        tensors = safetensors.torch.load_file(file)
        with safetensors.safe_open(file, "pt") as opened:
            expected = (opened.metadata() or {}).get(_KEY)
        require(expected is None or expected == _tensor_checksum(tensors), _mismatch(file.parent, file.name))
        return tensors
    return torch.load(file, map_location="cpu", weights_only=True)


def require_whole_archive(file: Path) -> None:
    """torch.save writes a zip file with a checksum for each tensor, and torch.load checks none of them."""
    if zipfile.is_zipfile(file):
        try:
            with zipfile.ZipFile(file) as archive:
                # torch.serialization.set_crc32_options can turn them off.
                is_whole = not any(entry.CRC for entry in archive.infolist()) or archive.testzip() is None
        # A damaged archive fails in many ways.
        except Exception:
            is_whole = False
        require(is_whole, _mismatch(file.parent, file.name))


def file_checksums(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """For files that cannot hold their own, by their names within `folder`."""
    return {file.relative_to(folder).as_posix(): _file_checksum(file) for file in sorted(files)}


def require_whole_files(folder: Path, checksums: Mapping[str, str]) -> None:
    for name, expected in checksums.items():
        require((folder / name).is_file(), f"{folder} is damaged: {name} is missing.")
        require(_file_checksum(folder / name) == expected, _mismatch(folder, name))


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


def _mismatch(folder: Path, name: str) -> str:
    return f"{folder} is damaged: {name} does not match its checksum."
