"""Stores all of a data set's examples in one memory-mapped table, with the row numbers of each split."""

import hashlib
import io
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from triptych.data.carving import TEST, TRAIN, UNUSED, Rows, carve_missing
from triptych.data.digests import digest
from triptych.data.files.layout import SPLITS
from triptych.data.former_splits import carve_as_formerly
from triptych.data.groups import Groups
from triptych.data.index import Index
from triptych.data.marks import Marker, input_marks
from triptych.data.passage_hashes import joined_marks, passage_marks
from triptych.data.reader import Reader, Stored
from triptych.data.running_text import chunks
from triptych.data.shards import Shards, arrow_writer
from triptych.data.splits import find_units
from triptych.data.text_shards import hashed
from triptych.data.tokenizer import Tokenizer
from triptych.data.trained_on import TRAINED_ON_FILE, TrainedOn
from triptych.errors import listing, require
from triptych.nn.tokens import Tokens

if TYPE_CHECKING:
    import datasets

_EXAMPLES, _SPLITS, _GROUPS = "examples.arrow", "splits.npz", "groups"
_ROWS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Corpus:
    examples: "datasets.Dataset"
    """The columns are `place`, `input` (text, an array's bytes, or the address of a `Stored` input), `target` (text, or
    label keys) and `other_references`."""
    splits: dict[str, np.ndarray]
    groups: np.ndarray | None = None
    """Each example has a group number, which the members of a group share."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        with np.load(folder / _SPLITS) as stored:
            return cls(_mapped(folder / _EXAMPLES), {split: stored[split] for split in SPLITS}, stored.get(_GROUPS))

    def take(self, column: str, rows: Sequence[int] | np.ndarray) -> list[Any]:
        return [cell.as_py() for cell in _cells(self.examples, column, rows)]

    def stream(self, column: str, rows: np.ndarray | None = None) -> Iterator[Any]:
        """Yields a column's values for the given rows, or for all."""
        rows = np.arange(len(self.examples)) if rows is None else rows
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from self.take(column, rows[start : start + _ROWS_AT_ONCE])


@dataclass(frozen=True)
class CorpusFacts:
    carved: list[str]
    test_in_train: int
    fingerprint: dict[str, str]
    """Each split has a hash of its examples in order, which does not depend on their file format."""
    label_counts: dict[str, dict[str, int]]
    grouped_by: list[str]
    test_in_trained_groups: int
    """Counts the test examples whose group is also in train. Only splits that came with the data can have any."""
    seen_by_ancestors: int


def write_corpus(
    folder: Path,
    reader: Reader[Any],
    input_type: pa.DataType,
    target_type: pa.DataType,
    marker: Marker = input_marks,
    ancestors: TrainedOn | None = None,
    *,
    is_running_text: bool = False,
) -> CorpusFacts:
    """Streams the reader's examples to disk, and carves out the splits that the data lacks.

    No example that `ancestors` records as trained on is held out.
    """
    options, ancestors = reader.options, ancestors or TrainedOn()
    index = Index(marker, Groups(reader.group_column), has_labels=target_type == pa.list_(pa.string()))
    _write_examples(folder, reader, index, input_type, target_type)
    index.groups.settle(index.marks)
    labels, classes = index.labels()
    if index.has_labels:
        _require_something_to_learn(labels, classes, reader)
    assigned = np.array(index.split)
    corpus = Corpus(_mapped(folder / _EXAMPLES), {})
    excluded = TrainedOn() if options.allow_seen else ancestors
    rows = _rows(index, labels, classes, excluded, corpus.stream("input") if is_running_text else ())
    if options.rules == 2:
        carved = carve_as_formerly(assigned, np.array(index.input), np.array(index.chosen_group), labels, options)
    else:
        carved = carve_missing(assigned, rows, reader)
    passages = TrainedOn()
    if is_running_text:
        passages = _sift_passages(assigned, corpus, carved * (options.rules > 2), reader, Shards(folder))
    splits = {split: np.flatnonzero(assigned == number) for number, split in enumerate(SPLITS)}
    groups = index.groups.numbers()
    arrays = splits if groups is None else splits | {_GROUPS: groups}
    np.savez(folder / _SPLITS, allow_pickle=False, **arrays)

    trained = TrainedOn(marks[assigned[numbers] == TRAIN] for numbers, marks in (index.marks, index.groups.marks))
    TrainedOn([ancestors.marks, trained.marks, passages.marks]).write(folder / TRAINED_ON_FILE)
    contents, is_test = np.array(index.content), assigned == TEST
    is_copy = _is_recorded(trained, *index.marks, len(assigned))[is_test]
    if passages:
        is_copy |= passages.holds_part_of(corpus.stream("input", splits["test"]))
    return CorpusFacts(
        carved,
        test_in_train=int(is_copy.sum()),
        fingerprint={name: hashlib.sha256(contents[own].tobytes()).hexdigest()[:16] for name, own in splits.items()},
        label_counts={
            name: dict(zip(classes, labels[own].sum(0).tolist(), strict=True)) for name, own in splits.items()
        },
        grouped_by=rows.grouped_by if options.rules > 2 or options.group_column else [],
        test_in_trained_groups=0 if groups is None else int(np.isin(groups[is_test], groups[splits["train"]]).sum()),
        seen_by_ancestors=int(rows.is_seen.sum()),
    )


def _sift_passages(
    assigned: np.ndarray, corpus: Corpus, carved: list[str], reader: Reader[Any], shards: Shards
) -> TrainedOn:
    """Takes out of train the passages that repeat carved ones, and returns the record of those that stay.

    Two copies of a text are cut at different places, so their passages are not copies of each other.
    """
    held_out = np.flatnonzero(np.isin(assigned, [SPLITS.index(split) for split in carved]))
    record, train = TrainedOn([passage_marks(corpus.stream("input", held_out))]), np.flatnonzero(assigned == TRAIN)
    table = pa.Table.from_batches(hashed(shards, corpus.stream("input", train), record))
    repeats = table["repeats"].to_numpy()
    if repeats.all():
        reader.report.warn("Every training passage repeats held-out text. The scores say nothing of new text.")
    elif repeats.any():
        assigned[train[repeats]], table = UNUSED, table.filter(~repeats)
        reader.report.found(f"{repeats.sum():,} passages left out of train, since they repeat held-out text")
    covering, lines = ([part.flatten().to_numpy() for part in table[name].chunks] for name in ("covering", "lines"))
    return TrainedOn([joined_marks(covering, lines)])


def _write_examples(
    folder: Path, reader: Reader[Any], index: Index, input_type: pa.DataType, target_type: pa.DataType
) -> None:
    schema = pa.schema(
        {"place": pa.string(), "input": input_type, "target": target_type, "other_references": pa.list_(pa.string())}
    )
    with (folder / _EXAMPLES).open("wb") as file, arrow_writer(file, schema) as append:
        for split, examples in reader.splits():
            for example in examples:
                is_bytes = isinstance(example.input, np.ndarray) and not pa.types.is_list(input_type)
                stored = example.input.tobytes() if is_bytes else example.input
                stored, input_digest = stored[:2] if isinstance(stored, Stored) else (stored, digest(stored))
                append(example.place.encode(errors="replace"), stored, example.target, example.other_references)
                index.has_labels &= reader.has_classes
                index.add(split, example, input_digest)
            require(index.split, f"{reader.options.path} holds no training examples that can be used.")


def _mapped(file: Path) -> "datasets.Dataset":
    import datasets  # It is slow to import, and a summary from the cache needs no example.

    return datasets.Dataset.from_file(str(file)).with_format("arrow")


def _cells(table: "datasets.Dataset", column: str, rows: Sequence[int] | np.ndarray) -> Iterator[pa.Scalar]:
    """Reads one column directly. Indexing the table would slice every column, once for each row."""
    return map(table.data.column(column).__getitem__, np.asarray(rows).tolist())


def _require_something_to_learn(labels: sparse.csr_array, keys: list[str], reader: Reader[Any]) -> None:
    names = [key for key in keys if key]
    require(
        len(names) >= 2,
        f"{reader.options.path}: all training examples have the one class {listing(names) or 'of no label'}, "
        "and a classifier needs two. Is --data.label_column right?",
    )
    counts = labels.copy().sign().sum(0)  # `sign` sorts each row in place, which would change the draw of max_train.
    if everywhere := [key for key, count in zip(keys, counts, strict=True) if count == labels.shape[0]]:
        found = f"{reader.options.path}: every example has the label{'s' * (len(everywhere) > 1)} {listing(everywhere)}"
        require(everywhere != names, f"{found}, so there is nothing to learn. A label vector may hold only 0 and 1.")
        reader.report.warn(f"{found}, which any model will get right.")


def _rows(
    index: Index, labels: sparse.csr_array, classes: list[str], ancestors: TrainedOn, passages: Iterable[str]
) -> Rows:
    count, own, of_groups = len(index.split), index.marks, index.groups.marks
    units = find_units(count, *(np.concatenate(parts) for parts in zip(own, of_groups, strict=True)))
    is_seen = _is_recorded(ancestors, *own, count)
    if ancestors:
        is_seen[np.flatnonzero(ancestors.holds_part_of(passages))] = True
    has_seen_group = _is_recorded(ancestors, *of_groups, count)
    return Rows(index.keys, units, is_seen, has_seen_group, labels, classes, index.groups.joining())


def _is_recorded(record: TrainedOn, rows: np.ndarray, marks: np.ndarray, count: int) -> np.ndarray:
    """Returns True for each of `count` examples that has a hash in the record."""
    return np.bincount(rows[record.holds(marks)], minlength=count) > 0


class TokenStore:
    def __init__(self, folder: Path, name: str) -> None:
        self._ids = _mapped(folder / f"{name}_tokens.arrow")
        self.lengths: np.ndarray = np.load(folder / f"{name}_lengths.npy")

    def take(self, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [cell.values.to_numpy() for cell in _cells(self._ids, "ids", rows)]


def write_tokens(folder: Path, name: str, sequences: Iterable[Tokens]) -> TokenStore:
    lengths, schema = array("i"), pa.schema({"ids": pa.list_(pa.int32())})
    with (folder / f"{name}_tokens.arrow").open("wb") as file, arrow_writer(file, schema) as append:
        for ids in sequences:
            append(np.array(ids, dtype=np.int32))
            lengths.append(len(ids))
    np.save(saved := io.BytesIO(), lengths)  # When numpy writes to a file itself, it does not report a full disk.
    (folder / f"{name}_lengths.npy").write_bytes(saved.getvalue())
    return TokenStore(folder, name)


def encode_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Tokenizes texts in chunks, so that only about a megabyte of them is in memory at once."""
    for chunk in chunks(texts, _CHARACTERS_AT_ONCE, len):
        yield from tokenizer.encode(chunk)


def percentiles(lengths: np.ndarray) -> dict[str, int]:
    return {f"p{p}": int(np.percentile(lengths, p, method="higher")) for p in (5, 50, 95, 99, 100)}
