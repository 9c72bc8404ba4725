"""Reads compressed files as streams, and unpacks archives into the cache."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

from triptych._support.places import cache_root
from triptych.errors import InputError, require

FREE_EXPANSION, MOST_EXPANSION = 512 << 20, 200
"""A file may expand to `FREE_EXPANSION` bytes, or to `MOST_EXPANSION` times its size if that is more."""
_BYTES_OF_AN_ENTRY = 4096
_DEEPEST_NESTING = 2
_UTF8_FLAG = 0x800
_ARCHIVE = re.compile(r"\.(zip|tgz|tbz2?|txz|tzst|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, NotImplementedError)


def _open_zstandard(path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path.open("rb"), compression="zstd")


_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    **dict.fromkeys([".gz", ".tgz"], ("gzip", gzip.open)),
    **dict.fromkeys([".bz2", ".tbz", ".tbz2"], ("bzip2", bz2.open)),
    **dict.fromkeys([".xz", ".txz"], ("xz", lzma.open)),
    **dict.fromkeys([".zst", ".tzst"], ("Zstandard", _open_zstandard)),
}


def plain_name(path: Path) -> str:
    """Returns a file's name without a compression suffix such as .gz."""
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name, flags=re.IGNORECASE)


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE.search(path.name)) and path.is_file()


class ExpansionLimit:
    """Counts down the bytes that a file may still expand to, which stops a decompression bomb."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.limit = self.left = max(FREE_EXPANSION, MOST_EXPANSION * path.stat().st_size)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise InputError(
                f"{self.path} expands past the limit of {self.limit >> 20:,} MiB for a file of its size. If that is "
                "as it should be, unpack it yourself."
            )


class _Decompressor(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self.kind, opener = _COMPRESSIONS[path.suffix.lower()]
        self.allowance, self.stream = ExpansionLimit(path), opener(path)

    def readinto(self, buffer: Any) -> int:
        try:
            content = self.stream.read(len(buffer))
        except (*_DAMAGE, OSError) as error:
            raise InputError(f"{self.allowance.path} is not a whole {self.kind} file ({error}).") from error
        self.allowance.spend(len(content))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        place = self.stream.seek(offset, whence)
        self.allowance.left = self.allowance.limit
        self.allowance.spend(place)
        return place

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.stream.seekable()

    def close(self) -> None:
        if hasattr(self, "stream"):
            self.stream.close()
        super().close()


def open_binary(path: Path) -> IO[bytes]:
    return io.BufferedReader(_Decompressor(path), 1 << 16) if path.suffix.lower() in _COMPRESSIONS else path.open("rb")


def unpacked_root() -> Path:
    return cache_root() / "unpacked"


def as_packed(path: Path) -> Path:
    """Returns the path to show for an unpacked file: its archive's name, and then its path in the archive."""
    return Path(*path.relative_to(unpacked_root()).parts[1:]) if path.is_relative_to(unpacked_root()) else path


def unpacked(archive: Path, is_former: bool = False) -> Path:
    """Unpacks an archive into the cache once, and returns that folder. `is_former` is `Reading.is_former`."""
    from filelock import FileLock

    from triptych.data.cache import cache_key, naming_the_cache

    home = unpacked_root() / cache_key(["archive", is_former], [archive])
    if not (folder := home / archive.name).is_dir():
        with naming_the_cache():
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / ".lock"):
                shutil.rmtree(partial := home / ".partial", ignore_errors=True)
                try:
                    if not folder.is_dir():
                        _unpack(archive, partial, ExpansionLimit(archive), is_former)
                        partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder


def _unpack(archive: Path, folder: Path, allowance: ExpansionLimit, is_former: bool, depth: int = 1) -> None:
    """Unpacks an archive as plain files only, so that no link or device can lead out of the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{allowance.path} ({archive.name})" if depth > 1 else str(allowance.path)
    links, inner = {}, []

    def inside(member: str) -> Path:
        parts = [part for part in re.split(r"[/\\]", member) if part not in ("", ".")]
        is_safe = parts and ".." not in parts and not re.match(r"[/\\]|[a-zA-Z]:", member)
        path = folder.joinpath(*parts)
        require(is_safe and path.is_relative_to(folder), f"{name} is not unpacked: {member!r} leads out of it.")
        return path

    try:
        for member, size, content in _members(archive, allowance, is_former):
            allowance.spend(size + _BYTES_OF_AN_ENTRY)
            (path := inside(member)).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                links[path] = inside(content)
                continue
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            if depth < _DEEPEST_NESTING and is_archive(path) and not path.name.startswith("."):
                inner.append(path)
    except (*_DAMAGE, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"{name} cannot be unpacked ({error}): download it again, or unpack it yourself.") from error
    for path, original in links.items():
        require(original.is_file(), f"{name} holds a link, {path.name!r}, that is not to a file: unpack it yourself.")
        allowance.spend(original.stat().st_size)
        shutil.copyfile(original, path)
    for path in dict.fromkeys(inner):  # A competition's download holds an archive for each split.
        _unpack(path, place := path.with_name(f".{path.name}"), allowance, is_former, depth + 1)
        found = [entry for entry in place.iterdir() if entry.name != "__MACOSX"]
        stem = path.with_name(_ARCHIVE.sub("", path.name))
        if not stem.exists():
            (found[0] if [entry.name for entry in found] == [stem.name] else place).rename(stem)
            path.unlink()
        shutil.rmtree(place, ignore_errors=True)


def _members(archive: Path, allowance: ExpansionLimit, is_former: bool) -> Iterator[tuple[str, int, IO[bytes] | str]]:
    """Yields each file's name, its size, and its content or the name that it links to."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = [entry for entry in zipped.infolist() if not entry.filename.endswith(("/", "\\"))]
            allowance.spend(sum(entry.file_size for entry in files))
            for entry in files:
                require(not entry.flag_bits & 1, f"{allowance.path} needs a password: unpack it yourself.")
                with zipped.open(entry) as content:
                    yield entry.filename if is_former else _zipped_name(entry), 0, content
        return
    header = tarfile.TarInfo if is_former else _StrictHeader
    with open_binary(archive) as file, tarfile.open(fileobj=file, mode="r|*", tarinfo=header) as stream:
        for member in stream:
            if member.islnk() or member.issym():
                base = posixpath.dirname(member.name) if member.issym() else ""
                yield member.name, 0, posixpath.normpath(posixpath.join(base, member.linkname))
            elif member.isfile() and (own := stream.extractfile(member)):
                yield member.name, member.size, own
        if not is_former:
            _require_only_padding(stream)


def _require_only_padding(stream: tarfile.TarFile) -> None:
    """Reads what follows the first empty block, at which tarfile stops. That also checks a compressed stream."""
    zeros = 0
    while stream.fileobj and (rest := stream.fileobj.read(1 << 16)):
        if any(rest):
            raise tarfile.ReadError("there is more after its end")
        zeros += len(rest)
    # tar pads to a whole record, of the usual size or a power of two. More zeros are room that a download never filled.
    size = stream.offset + tarfile.BLOCKSIZE + zeros
    if zeros > max(tarfile.RECORDSIZE, size & -size):
        raise tarfile.ReadError(f"its last {zeros:,} bytes are zeros, so files may be missing")


class _StrictHeader(tarfile.TarInfo):
    """Raises on a missing or damaged header, which tarfile would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError("it is cut short or damaged") from error


def _zipped_name(entry: zipfile.ZipInfo) -> str:
    """Decodes an entry's name. Linux and macOS write UTF-8 without its flag, and zipfile then reads code page 437."""
    try:
        return entry.filename if entry.flag_bits & _UTF8_FLAG else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename
