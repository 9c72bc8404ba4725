"""Runs slow preparation in shards, which several processes make at once and which survive an interruption."""

import hashlib
import itertools
import json
import multiprocessing
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, Self, TypeVar

import loky
import pyarrow as pa

from triptych._support import atomic
from triptych._support.processes import worker_pool
from triptych._support.version import __version__
from triptych.errors import InputError

SHARDS, RECEIPTS = "shards", "receipts"
_ROWS_IN_BATCH, _BYTES_IN_BATCH = 4096, 1 << 23
_MOST_PROCESSES = 32

Note = TypeVar("Note")


class Seal(NamedTuple):
    """A file's size and checksum, which show that it is still as it was written."""

    size: int
    checksum: int
    """The checksum is CRC-32, which runs at about the speed of the disk."""

    @classmethod
    def of(cls, path: Path) -> Self:
        checksum = 0
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
            return cls(file.tell(), checksum)

    def holds(self, path: Path, sealed_at: int = 0) -> bool:
        """Tells whether a file still matches. Its content is read only if it changed after `sealed_at`, in ns."""
        status = path.stat()
        return status.st_size == self.size and (0 < status.st_mtime_ns <= sealed_at or Seal.of(path) == self)


class Job(Protocol):
    """The work on one shard. It is pickled, and its module should be quick to import."""

    def identity(self) -> Iterable[bytes]:
        """Returns everything that the job's outcome depends on."""

    def run(self, file: BinaryIO) -> Any:
        """Writes the shard, and returns what the caller needs to know of it, as plain values."""

    def still_holds(self, result: Any) -> bool:
        """Tells whether an earlier result's failures would happen again, since not every cause is in the identity."""


class Shards:
    """Makes the shards of a folder in preparation. Each is named by its job's hash, so finished ones are reused."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reused = 0
        """Counts the shards that were reused from an earlier attempt."""
        self._used: set[str] = set()

    def make(self, jobs: Iterable[tuple[Job, Note]]) -> Iterator[tuple[str, Any, Note]]:
        """Runs the jobs, and yields each one's shard name and result, in order, with the note that came with it."""
        for part in (SHARDS, RECEIPTS):
            (self.folder / part).mkdir(exist_ok=True)
        for (name, result, is_reused), note in _in_processes(self.folder, iter(jobs)):
            self._used.add(name)
            self.reused += is_reused
            yield name, result, note

    def remove_unused(self) -> None:
        """Deletes empty shards, and those of an earlier attempt that no job wanted. Call it once all are made."""
        for path in (self.folder / SHARDS).glob("*"):
            if path.name not in self._used or not path.stat().st_size:
                path.unlink()

    def remove_all(self) -> None:
        """Deletes the shards, once all that is needed has been taken from them."""
        shutil.rmtree(self.folder / SHARDS)


def sealed_shards(folder: Path) -> dict[str, Seal]:
    """Returns the recorded checksums of a folder's shards by path, so that they need not be read again."""
    names = [path.name for path in (folder / SHARDS).glob("*")]
    return {f"{SHARDS}/{name}": receipt[0] for name in names if (receipt := _receipt(folder, name))}


def _receipt(folder: Path, name: str) -> tuple[Seal, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        seal, result = json.loads((receipt := folder / RECEIPTS / f"{name}.json").read_bytes())
        if Seal(*seal).holds(folder / SHARDS / name, receipt.stat().st_mtime_ns):
            return Seal(*seal), result
    return None


def _make(folder: Path, job: Job) -> tuple[str, Any, bool]:
    digest = hashlib.sha256(__version__.encode())
    for part in job.identity():
        digest.update(len(part).to_bytes(8) + part)
    name = digest.hexdigest()[:24]
    if (receipt := _receipt(folder, name)) and job.still_holds(receipt[1]):
        return name, receipt[1], True
    (folder / RECEIPTS / f"{name}.json").unlink(missing_ok=True)
    with atomic.replacing(path := folder / SHARDS / name) as file:
        result = job.run(file)
    atomic.write_text(folder / RECEIPTS / f"{name}.json", json.dumps([Seal.of(path), result]))
    return name, result, False


def _in_processes(folder: Path, jobs: Iterator[tuple[Job, Note]]) -> Iterator[tuple[tuple[str, Any, bool], Note]]:
    first = list(itertools.islice(jobs, min(loky.cpu_count(), _MOST_PROCESSES)))
    count, jobs = len(first), itertools.chain(first, jobs)
    del first
    if count < 2 or multiprocessing.current_process().daemon:  # A pool's worker may start no processes.
        yield from ((_make(folder, job), note) for job, note in jobs)
        return
    pool = worker_pool(count, {"RAYON_NUM_THREADS": "1"})  # A tokenizer would start a thread for each core.
    pending: deque[tuple[Any, Note]] = deque()
    try:
        while True:
            for job, note in itertools.islice(jobs, 2 * count - len(pending)):
                pending.append((pool.submit(_make, folder, job), note))
            if not pending:
                return
            yield pending[0][0].result(), pending.popleft()[1]
    except loky.BrokenProcessPool as error:
        raise InputError(
            "A process that prepares the data was killed, perhaps for lack of memory: run the command again to "
            "continue. To use fewer processes, set LOKY_MAX_CPU_COUNT."
        ) from error
    finally:
        pool.shutdown(kill_workers=bool(pending))


@contextmanager
def arrow_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[Callable[..., None]]:
    """Gives a function that appends one row. Only a small batch is ever in memory."""
    rows: list[tuple[Any, ...]] = []
    size = 0

    def flush() -> None:
        nonlocal size
        if rows:
            writer.write_batch(pa.record_batch(list(map(list, zip(*rows, strict=True))), schema=schema))
        rows.clear()
        size = 0

    def append(*row: Any) -> None:
        nonlocal size
        rows.append(row)
        size += sum(len(cell) for cell in row if isinstance(cell, Sized))
        if len(rows) >= _ROWS_IN_BATCH or size >= _BYTES_IN_BATCH:
            flush()

    with pa.ipc.new_stream(file, schema) as writer:
        yield append
        flush()
