"""What `triptych predict` writes: lines, JSON objects, or the input's table with the prediction beside it."""

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from triptych._support import atomic
from triptych._support.terminal import printable
from triptych.data.files import writers
from triptych.errors import InputError, listing, require
from triptych.models.inputs import Inputs, Item, plain_value
from triptych.models.predictor import Predictor
from triptych.storage.run_folder import RunFolder

_SUFFIXES = [".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".txt"]

_MODEL_FILES = re.compile(
    r".*\.(safetensors|bin|ckpt|onnx|py)|(.*config|.*\.index|tokenizer|vocab|modules|results|.*_tokens(_map)?)\.json"
    r"|config\.yaml|(vocab|merges)\.txt|metrics\.csv|README\.md"
)

Write = Callable[[Item, dict[str, Any]], None]


def input_guard(path: Path | None, run: Path) -> Callable[[Path | int], None]:
    """Gives a function that refuses an input which is also the output. The model's files are checked at once."""
    if path is None or not path.is_file():
        return lambda _: None
    output = path.stat()

    def guard(file: Path | int, role: str = "an input") -> None:
        try:
            status = os.fstat(file) if isinstance(file, int) else file.stat()
        except (OSError, ValueError):  # A missing input is reported where it is read.
            return
        if os.path.samestat(output, status):
            raise InputError(f"{path} is also {role}, and would be replaced: choose another --output.")

    if not (folder := run.expanduser()).is_dir():
        from triptych.pretrained.hub import fetch

        folder = fetch(run.as_posix())
    for pattern in ("*", "*/*", "model/*/*"):
        for file in folder.glob(pattern):
            if _MODEL_FILES.fullmatch(file.name):
                guard(file, "one of the model's files")
    training = None
    with contextlib.suppress(InputError):  # Predicting needs no results.
        training = RunFolder(folder).read_results().get("data", {}).get("path")
    if training:
        guard(Path(training), "the run's training data")
    return guard


@contextlib.contextmanager
def result_writer(
    path: Path | None, suffix: str, inputs: Inputs, predictor: Predictor, options: dict[str, Any]
) -> Iterator[Write]:
    """Gives a function that writes an input's result. A file appears only once it is complete."""
    names = predictor.result_columns(options)
    with _opened(path) as file:
        if suffix == ".jsonl":
            yield lambda item, result: _write_line(file, _json_line(item.cells, result, inputs))
        elif suffix == ".txt":
            paths = ["path"] if inputs.columns == ["path"] else []

            def write_text(item: Item, result: dict[str, Any]) -> None:
                cells, answers = item.cells, _result_cells(predictor, result, len(names))
                answers = predictor.result_line(cells.get("text", ""), answers, options)
                _write_line(file, _text_line([*(cells[name] for name in paths), *answers]))

            yield write_text
        else:
            # An input's own column is never replaced, even that of an earlier prediction.
            while set(names) & set(inputs.columns):
                names = [f"new_{name}" for name in names]
            own = (table.delimiter for table in inputs.tables if table.delimiter not in ("\t", None))
            delimiter = "\t" if suffix == ".tsv" else next(own, None) or ","
            header = [*inputs.columns, *names]
            for_excel = path is not None and not atomic.is_stream(path)
            with writers.open_writer(file, suffix, header, delimiter, for_excel=for_excel) as write_row:
                yield lambda item, result: write_row(
                    [*_input_cells(item, inputs, suffix), *_result_cells(predictor, result, len(names))]
                )


def output_format(path: Path | None, as_json: bool, inputs: Inputs, any_suffix: bool) -> str:
    if path is None or (atomic.is_stream(path) and path.suffix.lower() not in _SUFFIXES):
        is_tsv = all(table.delimiter == "\t" for table in inputs.tables)
        return ".jsonl" if as_json else ".txt" if not inputs.tables else ".tsv" if is_tsv else ".csv"
    suffix = path.suffix.lower().replace(".ndjson", ".jsonl")
    if not (path.parent.is_dir() and not path.is_dir()):
        raise InputError(f"{path} cannot be written: give a file in a folder that exists.")
    if as_json:
        if suffix in _SUFFIXES[:4]:
            raise InputError(f"--json writes JSON Lines, and {path} is named as a table: drop one of them.")
        return ".jsonl"
    # A translation may be saved as test.de.
    is_corpus_side = any_suffix and suffix not in (".xls", ".ods", ".gz", ".json")
    require(suffix in _SUFFIXES or is_corpus_side, f"{path}: --output can write {listing(_SUFFIXES)}.")
    return suffix if suffix in _SUFFIXES else ".txt"


def _opened(path: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    if path:
        return atomic.replacing(path)
    if isinstance(sys.stdout, io.TextIOWrapper):
        return contextlib.nullcontext(sys.stdout.buffer)
    return _printed()


@contextlib.contextmanager
def _printed() -> Iterator[BinaryIO]:
    """A notebook's standard output takes only text."""
    yield (collected := io.BytesIO())
    sys.stdout.write(collected.getvalue().decode())


def _write_line(file: BinaryIO, line: str) -> None:
    file.write(f"{line}\n".encode(errors="replace"))
    file.flush()


def _text_line(cells: list[Any]) -> str:
    texts = ("" if cell is None else f"{cell:.4f}" if isinstance(cell, float) else printable(cell) for cell in cells)
    return "\t".join(texts).rstrip("\t")


def _json_line(cells: dict[str, Any], result: dict[str, Any], inputs: Inputs) -> str:
    source = {"row": _json_safe(cells)} if inputs.tables else {"path": cells["path"]} if "path" in cells else {}
    # Many programs end a line at U+2028 and U+2029, and a terminal obeys C1 control codes, so these are escaped.
    line = json.dumps(result | source, ensure_ascii=False, default=str)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line)


def _json_safe(value: Any) -> Any:
    """Returns a cell with None for what JSON cannot hold: an image's bytes, and NaN."""
    value = plain_value(value)
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)) else value


def _input_cells(item: Item, inputs: Inputs, suffix: str) -> list[Any]:
    values = [item.cells.get(name) for name in inputs.columns]
    if suffix == ".parquet":
        return list(map(plain_value, values))
    if suffix == ".xlsx" and item.table and item.table.delimiter:  # CSV has no types.
        return [writers.as_number(value) for value in values]
    return [value if isinstance(value, writers.Formatted) else _json_safe(value) for value in values]


def _result_cells(predictor: Predictor, result: dict[str, Any], count: int) -> list[Any]:
    return (predictor.result_cells(result) + [None] * count)[:count]
