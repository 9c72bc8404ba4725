"""The slow work on running text, in shards: tokenising it, and hashing it to find copies. It imports no torch."""

import functools
import hashlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import tokenizers

from triptych.data.passage_hashes import Marks, hashes_of
from triptych.data.running_text import Stretch, chunks, encode_stretches
from triptych.data.shards import SHARDS, Job, Shards
from triptych.data.trained_on import TrainedOn

_CHARACTERS_IN_SHARD = 1 << 22


@dataclass(frozen=True)
class _TextJob:
    """A shard has a row for each text."""

    def columns(self) -> dict[str, pa.Array]:
        raise NotImplementedError

    def run(self, file: BinaryIO) -> None:
        batch = pa.record_batch(self.columns())
        with pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)

    def identity_of(self, texts: Iterable[str]) -> Iterable[bytes]:
        return (text.encode(errors="replace") for text in [type(self).__name__, *texts])

    def still_holds(self, result: Any) -> bool:
        return True


@dataclass(frozen=True)
class _Tokenizing(_TextJob):
    stretches: list[Stretch]
    file: Path
    sha256: bytes

    def identity(self) -> Iterable[bytes]:
        return [self.sha256, *self.identity_of(text for own in self.stretches for text in (own.before, own.text))]

    def columns(self) -> dict[str, pa.Array]:
        # numpy reads a list of numbers three times as fast as Arrow does.
        ids = [np.array(own, np.int32) for own in encode_stretches(self._encode, self.stretches)]
        return {"ids": pa.array(ids, pa.list_(pa.int32()))}

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encodings = _backend(self.file, self.sha256).encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


@functools.lru_cache(maxsize=1)
def _backend(file: Path, sha256: bytes) -> tokenizers.Tokenizer:
    """Encodes as `Tokenizer` does, whose module would cost each worker the time and memory of importing torch."""
    backend = tokenizers.Tokenizer.from_file(str(file))
    backend.encode_special_tokens = True
    return backend


@dataclass(frozen=True)
class _Hashing(_TextJob):
    texts: list[str]
    held_out: TrainedOn

    def identity(self) -> Iterable[bytes]:
        return [self.held_out.marks.tobytes(), *self.identity_of(self.texts)]

    def columns(self) -> dict[str, pa.Array]:
        hashes = hashes_of(self.texts)
        repeats = pa.array(self.held_out.holds_much_of(hashes))
        return {"repeats": repeats, "covering": self._by_text(hashes.covering), "lines": self._by_text(hashes.lines)}

    def _by_text(self, marks: Marks) -> pa.Array:
        return pa.ListArray.from_arrays(marks.passages.searchsorted(np.arange(len(self.texts) + 1)), marks.values)


def tokenized(shards: Shards, tokenizer_file: Path, texts: Iterable[Stretch]) -> Generator[np.ndarray, None, None]:
    sha256 = hashlib.sha256(tokenizer_file.read_bytes()).digest()
    parts = chunks(texts, _CHARACTERS_IN_SHARD, lambda own: len(own.text))
    for shard in _made(shards, (_Tokenizing(part, tokenizer_file, sha256) for part in parts)):
        yield from (cell.values.to_numpy() for cell in shard["ids"])


def hashed(shards: Shards, passages: Iterable[str], held_out: TrainedOn) -> Iterator[pa.RecordBatch]:
    """Yields tables that say of each passage whether it `repeats` held-out text, with its `covering` and `lines`."""
    return _made(shards, (_Hashing(chunk, held_out) for chunk in chunks(passages, _CHARACTERS_IN_SHARD, len)))


def _made(shards: Shards, jobs: Iterable[Job]) -> Iterator[pa.RecordBatch]:
    for name, _, _ in shards.make((job, None) for job in jobs):
        yield pa.ipc.open_stream((shards.folder / SHARDS / name).read_bytes()).read_next_batch()
