"""Reads Parquet files, Arrow files and Hub data sets, which all arrive as Arrow batches."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from triptych.data.files.archives import open_binary
from triptych.data.files.reading import Reading
from triptych.data.files.table import Row, Table, unique_names
from triptych.errors import InputError

_BATCH_ROWS = 256
_END = b"\xff\xff\xff\xff\0\0\0\0"
"""These bytes end an Arrow stream. pyarrow does not notice a stream that is cut between two batches."""


def open_parquet(path: Path) -> Table:
    def read(take: Callable[[pq.ParquetFile], Iterable[Any]]) -> Iterator[Any]:
        try:
            with open_binary(path) as file:
                yield from take(pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False))
        except (pa.ArrowException, OSError, EOFError) as error:
            raise InputError(f"{path} cannot be read as Parquet ({error}).") from error

    (schema,) = read(lambda file: [file.schema_arrow])
    return _table(str(path), schema, lambda: read(lambda file: file.iter_batches(_BATCH_ROWS)), path.parent)


def open_arrow(path: Path, reading: Reading) -> Table:
    """Opens an Arrow stream, as `save_to_disk` writes it, or a Feather file."""

    def read() -> Iterator[Any]:
        try:
            with open_binary(path) as file:
                if file.read(8).startswith(b"ARROW1"):
                    yield (reader := pa.ipc.open_file(file)).schema
                    yield from map(reader.get_batch, range(reader.num_record_batches))
                    return
            with open_binary(path) as file:
                yield (stream := pa.ipc.open_stream(file)).schema
                yield from stream
                if file.seekable() and file.seek(-len(_END), os.SEEK_CUR) and file.read(len(_END)) != _END:
                    reading.unsettled(f"{path} is cut short: download it again.")
        except (pa.ArrowException, OSError, EOFError) as error:
            raise InputError(f"{path} cannot be read as an Arrow file ({error}).") from error

    return _table(str(path), next(read()), lambda: itertools.islice(read(), 1, None), path.parent)


def dataset_table(name: str, dataset: datasets.Dataset) -> Table:
    return _table(name, dataset.features.arrow_schema, lambda: dataset.with_format("arrow").iter(_BATCH_ROWS), Path())


def streamed_table(name: str, dataset: datasets.IterableDataset) -> Table:
    def batches() -> Iterator[pa.Table]:
        try:
            yield from dataset.with_format("arrow").iter(_BATCH_ROWS)
        except Exception as error:  # The hub's clients raise many unrelated types.
            raise InputError(f"{name} cannot be streamed ({' '.join(str(error).split())[:300]}).") from error

    # Only a card or a Parquet file gives the columns beforehand.
    first = dataset.features.arrow_schema.empty_table() if dataset.features else next(batches(), pa.table({}))
    return _table(name, first.schema, batches, Path())


def _table(name: str, schema: pa.Schema, batches: Callable[[], Iterable[Any]], folder: Path) -> Table:
    columns = unique_names(schema.names)

    def rows() -> Iterator[Row]:
        values = (row for batch in batches() for row in zip(*(c.to_pylist() for c in batch.columns), strict=True))
        for number, row in enumerate(values, 1):
            yield Row(f"{name}, row {number}", dict(zip(columns, row, strict=True)))

    features = datasets.Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else {}
    inner = {column.strip(): getattr(feature, "feature", feature) for column, feature in features.items()}
    names = {column: feature.names for column, feature in inner.items() if isinstance(feature, datasets.ClassLabel)}
    return Table(name, columns, rows, folder=folder, class_names=names, kind="a Parquet or Arrow table")
