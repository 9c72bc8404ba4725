"""All of a data set's examples in one memory-mapped table, and the rows of each split."""

import hashlib
import io
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
from scipy import sparse

from triptych.data.files.layout import SPLITS
from triptych.data.reader import Example, Reader, Stored
from triptych.data.shards import arrow_writer
from triptych.data.splits import carve, find_units
from triptych.data.tokenizer import Tokenizer
from triptych.errors import listing, require
from triptych.nn.tokens import Tokens

_EXAMPLES, _SPLITS = "examples.arrow", "splits.npz"
_ROWS_AT_ONCE = 256
_COPIES = 5

_CHARACTERS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Corpus:
    examples: datasets.Dataset
    """Columns: `place`, `input` (text, an array's bytes, or the address of a `Stored` input), `target` (text, or label
    keys) and `other_references`."""
    splits: dict[str, np.ndarray]

    @classmethod
    def open(cls, folder: Path) -> Self:
        with np.load(folder / _SPLITS) as splits:
            return cls(datasets.Dataset.from_file(str(folder / _EXAMPLES)).with_format("arrow"), dict(splits))

    def take(self, column: str, rows: Sequence[int] | np.ndarray) -> list[Any]:
        return self.examples[np.asarray(rows).tolist()][column].to_pylist()

    def stream(self, column: str, rows: np.ndarray | None = None) -> Iterator[Any]:
        """Of the given rows, or of all."""
        rows = np.arange(len(self.examples)) if rows is None else rows
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from self.take(column, rows[start : start + _ROWS_AT_ONCE])


@dataclass(frozen=True)
class CorpusFacts:
    carved: list[str]
    test_in_train: int
    fingerprint: dict[str, str]
    """Of each split's examples in order, whatever file format they came in."""
    label_counts: dict[str, dict[str, int]]


class _Index:
    """The few numbers per example that splitting needs."""

    def __init__(self, *, has_labels: bool) -> None:
        self.has_labels = has_labels
        self.split, self.input, self.content, self.group = array("b"), array("Q"), array("Q"), array("Q")
        self.label_ids, self.label_ends = array("i"), array("q", [0])
        self.keys: dict[str, int] = {}

    def add(self, split: str, example: Example, digest: int) -> None:
        self.split.append(SPLITS.index(split))
        self.input.append(digest)
        self.content.append(_digest(f"{self.input[-1]}{example.target!r}{list(example.other_references) or ''}"))
        self.group.append(_digest(example.group) if example.group else 0)
        # Examples whose target is a text, or that have no label, form a stratum of their own.
        keys = (example.target if self.has_labels else []) or [""]
        self.label_ids.extend(self.keys.setdefault(key, len(self.keys)) for key in keys)
        self.label_ends.append(len(self.label_ids))

    def labels(self) -> tuple[sparse.csr_array, list[str]]:
        """An (examples, classes) matrix, and the classes' keys in sorted order."""
        matrix = sparse.csr_array((np.ones(len(self.label_ids), dtype=np.int32), self.label_ids, self.label_ends))
        keys = sorted(self.keys)
        return matrix[:, [self.keys[key] for key in keys]], keys


def write_corpus(folder: Path, reader: Reader[Any], input_type: pa.DataType, target_type: pa.DataType) -> CorpusFacts:
    """Streams the reader's examples to disk, and carves out the splits that the data lacks."""
    index = _Index(has_labels=target_type == pa.list_(pa.string()))
    schema = pa.schema(
        {"place": pa.string(), "input": input_type, "target": target_type, "other_references": pa.list_(pa.string())}
    )
    with (folder / _EXAMPLES).open("wb") as file, arrow_writer(file, schema) as append:
        for split, examples in reader.splits():
            for example in examples:
                is_bytes = isinstance(example.input, np.ndarray) and not pa.types.is_list(input_type)
                stored = example.input.tobytes() if is_bytes else example.input
                stored, digest = stored if isinstance(stored, Stored) else (stored, _digest(stored))
                append(example.place.encode(errors="replace"), stored, example.target, example.other_references)
                index.has_labels &= reader.has_classes
                index.add(split, example, digest)
            require(index.split, f"{reader.options.path} holds no training examples that can be used.")
    labels, keys = index.labels()
    names = [key for key in keys if key]
    require(
        len(names) >= 2 or not index.has_labels,
        f"{reader.options.path}: all training examples have the one class {listing(names) or 'of no label'}, "
        "and a classifier needs two. Is --data.label_column right?",
    )
    if index.has_labels and (
        everywhere := [key for key, n in zip(keys, labels.sign().sum(0), strict=True) if n == labels.shape[0]]
    ):
        found = f"{reader.options.path}: every example has the label{'s' * (len(everywhere) > 1)} {listing(everywhere)}"
        require(everywhere != names, f"{found}, so there is nothing to learn. A label vector may hold only 0 and 1.")
        reader.report.warn(f"{found}, which any model will get right.")
    assigned, digests = np.array(index.split), np.array(index.input)
    carved = _carve_missing(assigned, digests, np.array(index.group), labels, keys, reader)
    splits = {split: np.flatnonzero(assigned == number) for number, split in enumerate(SPLITS)}
    np.savez(folder / _SPLITS, allow_pickle=False, **splits)
    overlap, contents = int(np.isin(digests[splits["test"]], digests[splits["train"]]).sum()), np.array(index.content)
    fingerprint = {split: hashlib.sha256(contents[rows].tobytes()).hexdigest()[:16] for split, rows in splits.items()}
    counts = {split: dict(zip(keys, labels[rows].sum(0).tolist(), strict=True)) for split, rows in splits.items()}
    return CorpusFacts(carved, overlap, fingerprint, counts)


def _carve_missing(
    assigned: np.ndarray,
    digests: np.ndarray,
    groups: np.ndarray,
    labels: sparse.csr_array,
    keys: list[str],
    reader: Reader[Any],
) -> list[str]:
    """Moves rows of `assigned` from train to each split that has none, and returns those splits."""
    options = reader.options
    missing = [split for number, split in enumerate(SPLITS) if number not in assigned]
    rows = np.flatnonzero(assigned == 0)
    if not (missing := [split for split in missing if split != "validation" or options.carves_validation(len(rows))]):
        return []
    fractions = [min(getattr(options, f"{split}_fraction"), options.max_held_out / len(rows)) for split in missing]
    units = find_units(digests[rows], groups[rows])
    chosen, too_small = carve(units, labels[rows], fractions, options.split_seed)
    if chosen.max() < 0 and not groups.any() and len(rows) >= _COPIES * (distinct := units.max() + 1):
        # Such data is made up to try the program. Its held-out splits can only be copies.
        chosen, too_small = carve(np.arange(len(rows)), labels[rows], fractions, options.split_seed)
        reader.report.warn(
            f"The {len(rows):,} examples are copies of only {distinct:,}, which are in every split. The scores "
            "say nothing of new examples."
        )
    for number, split in enumerate(missing):
        require(
            number in chosen,
            f"{options.path} has too few distinct {'groups' if options.group_column else 'examples'}"
            f"{' of each class' if len(keys) > 1 else ''} to carve a {split} split from its {len(rows):,} rows. "
            f"{reader.least_needed}".rstrip(),
        )
        assigned[rows[chosen == number]] = SPLITS.index(split)
    if small := [keys[label] for label in too_small if keys[label]]:
        reader.report.warn(
            f"Too small to split, and so only in train: the class{'es' * (len(small) > 1)} {listing(small)}."
        )
    return missing


def _digest(content: Any) -> int:
    """Of a text, of bytes, or of numbers."""
    if not isinstance(content, bytes):
        content = content.encode() if isinstance(content, str) else np.asarray(content).tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


class TokenStore:
    def __init__(self, folder: Path, name: str) -> None:
        self._ids = datasets.Dataset.from_file(str(folder / f"{name}_tokens.arrow")).with_format("arrow")
        self.lengths: np.ndarray = np.load(folder / f"{name}_lengths.npy")

    def take(self, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return list(self._ids[np.asarray(rows).tolist()]["ids"].to_numpy())


def write_tokens(folder: Path, name: str, sequences: Iterable[Tokens]) -> TokenStore:
    lengths, schema = array("i"), pa.schema({"ids": pa.list_(pa.int32())})
    with (folder / f"{name}_tokens.arrow").open("wb") as file, arrow_writer(file, schema) as append:
        for ids in sequences:
            append(np.array(ids, dtype=np.int32))
            lengths.append(len(ids))
    np.save(saved := io.BytesIO(), lengths)  # numpy's own writing to a file does not say that the disk is full.
    (folder / f"{name}_lengths.npy").write_bytes(saved.getvalue())
    return TokenStore(folder, name)


def encode_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Only about a megabyte of text is in memory at once."""
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += len(text)
        if size >= _CHARACTERS_AT_ONCE:
            yield from tokenizer.encode(chunk)
            chunk, size = [], 0
    yield from tokenizer.encode(chunk)


def percentiles(lengths: np.ndarray) -> dict[str, int]:
    return {f"p{p}": int(np.percentile(lengths, p, method="higher")) for p in (5, 50, 95, 99, 100)}
