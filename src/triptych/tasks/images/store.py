"""Decoded images in shards: the jobs that write them, and reading them back. It imports no torch."""

import errno
import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
from PIL import Image

from triptych._support.folders import file_version
from triptych.data.shards import SHARDS, arrow_writer
from triptych.errors import InputError, require
from triptych.tasks.images import pixels
from triptych.tasks.images.files import ImageSource
from triptych.tasks.images.pixels import Resize, ValueRange

_IMAGES_IN_SHARD, _SOURCE_BYTES_IN_SHARD = 256, 1 << 24
_SCHEMA = pa.schema({"pixels": pa.binary(), "original": pa.binary(), "original_digest": pa.binary()})
_MOST_OPEN_SHARDS = 30_000
"""Linux lets a process map about 65,000 files."""
_BAD_FILE_ERRNOS = (
    None,
    errno.EINVAL,
    errno.EACCES,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)
"""These errors mean a bad image. Pillow's own have no number, and a damaged header can make a seek fail."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Decoder:
    size: int
    channels: int
    resize: Resize
    value_range: ValueRange | None
    center_crop: float | None

    def pixels(self, source: ImageSource | None) -> np.ndarray:
        require(source is not None, "it has no image")
        assert source is not None
        require(not isinstance(source, Path) or source.is_file(), f"{_name(source)} does not exist")
        return pixels.load_pixels(source, self.size, self.channels, self.resize, self.value_range, self.center_crop)

    def original(self, source: Any) -> bytes:
        return pixels.keep_original(source, self.size, self.channels, self.value_range)


def _name(source: ImageSource) -> str:
    return str(source) if isinstance(source, Path) else ""


def in_groups(items: Iterable[Item], source_of: Callable[[Item], ImageSource | None]) -> Iterator[list[Item]]:
    """Groups items into shards. Images from inside a table stay in memory until then, so their bytes count too."""
    group, size = [], 0
    for item in items:
        group.append(item)
        source = source_of(item)
        if isinstance(source, bytes | Image.Image):
            size += len(source) if isinstance(source, bytes) else 3 * source.width * source.height
        if len(group) >= _IMAGES_IN_SHARD or size >= _SOURCE_BYTES_IN_SHARD:
            yield group
            group, size = [], 0
    if group:
        yield group


def _versions(sources: Iterable[ImageSource | None]) -> Iterator[bytes]:
    for source in sources:
        yield file_version(source) if isinstance(source, Path) else pickle.dumps(source)


def _attempt(read: Callable[[Any], Item], source: ImageSource | None) -> Item | str:
    """Returns what `read` gives, or why the image is bad. A failure of the file system is raised instead."""
    try:
        return read(source)
    except (InputError, OSError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and cause.errno not in _BAD_FILE_ERRNOS:
            raise InputError(
                f"{source!s} cannot be read ({cause.strerror}): run the command again to continue."
            ) from error
        return str(error)


def _fail_again(read: Callable[[Any], object], sources: Iterable[ImageSource | None], outcomes: list[Any]) -> bool:
    pairs = zip(sources, outcomes, strict=True)
    return all(_attempt(read, source) == outcome for source, outcome in pairs if isinstance(outcome, str))


@dataclass(frozen=True)
class Measuring:
    """A job that gives, for each image, its measures or the reason why it has none."""

    sources: list[ImageSource]

    def identity(self) -> Iterator[bytes]:
        yield b"measures"
        yield from _versions(self.sources)

    def run(self, file: BinaryIO | None = None) -> list[Any]:
        return [_attempt(self._measures, source) for source in self.sources]

    def still_holds(self, result: list[Any]) -> bool:
        return _fail_again(self._measures, self.sources, result)

    @staticmethod
    def _measures(source: ImageSource) -> list[float]:
        width, height, channels, extremes = pixels.measure(source)
        return [width * height, channels, *(extremes or [np.nan] * 2)]


@dataclass(frozen=True)
class Decoding:
    """A job that gives, for each image, the hashes of its square and its source, or the reason why it has none."""

    sources: list[ImageSource | None]
    decoder: Decoder
    keeps_originals: bool

    def identity(self) -> Iterator[bytes]:
        yield b"squares and sources"
        yield repr((self.decoder, self.keeps_originals)).encode()
        yield from _versions(self.sources)

    def run(self, file: BinaryIO) -> list[list[int] | str]:
        outcomes: list[list[int] | str] = []
        with arrow_writer(file, _SCHEMA) as append:
            for source in self.sources:
                if isinstance(row := _attempt(self._row, source), str):
                    outcomes.append(row)
                    append(b"", b"", b"")
                else:
                    outcomes.append([int.from_bytes(_digest(row[0])), pixels.content_digest(source)])  # type: ignore[arg-type]
                    append(*row)
        return outcomes

    def still_holds(self, result: list[Any]) -> bool:
        return _fail_again(self._row, self.sources, result)

    def _row(self, source: ImageSource | None) -> tuple[bytes, bytes, bytes]:
        square = self.decoder.pixels(source).tobytes()
        if not self.keeps_originals:
            return square, b"", b""
        original = self.decoder.original(source)
        # The pixels are hashed, since the file's bytes also change with its tags and the library that compressed it.
        image = pixels.open_original(original, self.decoder.channels)
        return square, original, _digest(repr(image.size).encode() + image.tobytes())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def address(shard: str, row: int) -> str:
    return f"{shard}/{row}"


class ImageStore:
    """Finds an image by the address that the corpus holds for it. A shard is mapped when it is first needed."""

    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size
        self._shard = lru_cache(_MOST_OPEN_SHARDS)(lambda name: _map(folder / SHARDS / name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.size)

    def pixels(self, address: str) -> np.ndarray:
        """Returns the image as uint8 (channels, size, size)."""
        return np.frombuffer(self._cell("pixels", address), np.uint8).reshape(-1, self.size, self.size)

    def original(self, address: str) -> bytes:
        """Returns the bytes of the original image's file."""
        return self._cell("original", address)

    def fingerprint_of_originals(self, addresses: Iterable[str]) -> str:
        digests = (self._cell("original_digest", address) for address in addresses)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    def _cell(self, column: str, address: str) -> bytes:
        shard, _, row = address.partition("/")
        return self._shard(shard)[column][int(row)].as_py()


def _map(path: Path) -> dict[str, pa.ChunkedArray]:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_stream(file).read_all()
    return dict(zip(table.column_names, table.columns, strict=True))
