"""Finds a column that marks each row's split: by name, as `subset` may, or as a flag, as `is_valid` does."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from triptych.data.files.layout import split_of_value
from triptych.data.files.names import words
from triptych.data.files.table import Row, Table, match_column
from triptych.data.files.text import cell_text
from triptych.errors import InputError, listing, require

OPTION = "--data.split_column"
_SURE_NAMES = {"split", "splits", "partition", "traintest", "traintestsplit", "trainvaltest"}
_LIKELY_NAMES = _SURE_NAMES | {"set", "subset", "usage", "dataset", "phase", "fold"}
_FLAG_FILLER = {"is", "in", "for", "use", "used", "as", "flag"}
_TRUE, _FALSE = {"true", "yes", "y", "t", "1", "1.0", "x"}, {"false", "no", "n", "f", "0", "0.0", ""}
_FLAG_VALUES = _TRUE | _FALSE
_MOST_VALUES, _MOST_SPLITS = 50, 4


@dataclass(frozen=True)
class SplitColumn:
    names: Mapping[str, str | None]
    """Maps each flag column to the split that it marks. A single column of split names maps to None."""
    unmarked: str | None
    """A row goes to this split if its cell is blank, or it has no flag set."""
    splits: frozenset[str] = frozenset()
    """These splits have at least one row."""
    locate: Callable[[Mapping[str, Any]], str | None] | None = None
    """Finds a row's split where no column marks it, as from the folder of the image that it names."""

    def counted_in(self, table: Table) -> "SplitColumn":
        splits = {self.split_of(row.cells) for row in table.rows() if not row.problem and not row.is_blank}
        return replace(self, splits=frozenset(filter(None, splits)))

    def split_of(self, cells: Mapping[str, Any]) -> str | None:
        if self.locate:
            return self.locate(cells) or self.unmarked
        values = [(cell_text(cells.get(name)), flag) for name, flag in self.names.items()]
        found = {flag or split_of_value(text) for text, flag in values if (text.lower() in _TRUE if flag else text)}
        return self.unmarked if not found else found.pop() if len(found) == 1 else None

    def rows_of(self, table: Table, split: str) -> Table:
        """Returns a split's rows, with the marking cells emptied so that nothing takes them for a label or a text."""

        def rows() -> Iterator[Row]:
            for row in table.rows():
                own = self.split_of(row.cells)
                if not own and not row.problem and not row.is_blank:
                    marks = listing(cell_text(row.cells.get(name)) for name in self.names)
                    cause = f"its {listing(self.names)} is {marks}, which names no single split (see {OPTION})"
                    row = row._replace(problem=cause)
                if split == ("train" if row.problem else own):
                    yield row._replace(cells=row.cells | dict.fromkeys(self.names))

        return replace(table, rows=rows)


def find_split_column(table: Table, chosen: str, free: Collection[str]) -> SplitColumn | None:
    """Returns the `chosen` column or else, among the `free` columns, one that plainly marks splits."""
    sample = table.sample()
    if chosen:
        candidates = [match_column(chosen, table.columns, table.name, OPTION)]
    else:
        candidates = [name for name in free if _may_mark(name, sample)]
    if not candidates:
        return _nested(table, free, sample)
    values = _values(table, candidates)
    flags = {name: split for name in candidates if (split := _flag_for(name)) and values[name].keys() <= _FLAG_VALUES}
    named = [name for name in candidates if name not in flags and _names_splits(name, values[name], bool(chosen))]
    if chosen and not named and not flags:
        require(
            values[candidates[0]].keys() <= _FLAG_VALUES,
            f"{table.name}: {OPTION} takes a column of train, validation and test, or of true for the test rows, and "
            f"{candidates[0]!r} holds {listing(values[candidates[0]], 4)}.",
        )
        flags = {candidates[0]: "test"}
    if not chosen:
        _require_settled(table, named, flags, values, sample)
    if named:
        has_train = "train" in map(split_of_value, values[named[0]])
        found = SplitColumn({named[0]: None}, None if has_train else "train")
    elif flags:
        found = SplitColumn(flags, next(split for split in ("train", "test", None) if split not in flags.values()))
    else:
        return None
    return found.counted_in(table)


def _nested(table: Table, free: Collection[str], sample: list[dict[str, Any]]) -> SplitColumn | None:
    """Finds the marks of records such as `{"text": ..., "meta": {"split": "test"}}`."""
    records = ((name, cells[name]) for cells in sample[:1] for name in free if isinstance(cells.get(name), dict))
    keys = ((name, key) for name, record in records for key in record if is_sure(key))
    if not (found := next(keys, None)):
        return None

    def locate(cells: Mapping[str, Any]) -> str | None:
        record = cells.get(found[0])
        return split_of_value(cell_text(record.get(found[1]))) if isinstance(record, dict) else None

    return SplitColumn({}, "train", locate=locate).counted_in(table)


def is_sure(name: str) -> bool:
    """Tells whether a column's name alone says that it is about splits."""
    return "".join(words(name)) in _SURE_NAMES


def _may_mark(name: str, sample: list[dict[str, Any]]) -> bool:
    if _flag_for(name) or is_sure(name) or _LIKELY_NAMES & set(words(name)[-1:]):
        return True
    # The first row may be a header that was not recognised.
    cells = [cells.get(name) for cells in sample[1:]]
    return bool(cells) and all(isinstance(cell, str) and len(cell) < 20 and split_of_value(cell) for cell in cells)


def _values(table: Table, names: list[str]) -> dict[str, Counter[str]]:
    """Counts each column's values over the whole table, which may be sorted by them."""
    counts = {name: Counter[str]() for name in names}
    for row in table.rows():
        if row.problem or row.is_blank:
            continue
        for name in names:
            if len(counts[name]) <= _MOST_VALUES:
                counts[name][cell_text(row.cells.get(name)).lower()] += 1
    return counts


def _flag_for(name: str) -> str | None:
    parts = [word for word in words(name) if word not in _FLAG_FILLER]
    if len({split_of_value(word) for word in parts} - {None}) > 1:  # `train_test` does not say which split is 1.
        return None
    return split_of_value(re.sub("^is", "", "".join(parts)))


def _names_splits(name: str, values: Counter[str], is_chosen: bool) -> bool:
    splits = list(map(split_of_value, values))
    if is_chosen or _SURE_NAMES & set(words(name)):
        return any(splits)
    if _LIKELY_NAMES & set(words(name)[-1:]):
        return "train" in splits or (any(splits) and len(values) <= _MOST_SPLITS)
    return "train" in splits and all(splits)


def _require_settled(
    table: Table, named: list[str], flags: dict[str, str], values: dict[str, Counter[str]], sample: list[dict[str, Any]]
) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(f"{table.name}: {cause}. Name the column with {OPTION}, or set {OPTION} false.")

    if len(named) + bool(flags) > 1:
        raise refuse(f"{listing([*named, *flags])} could each mark the splits")
    for name, counts in values.items():
        if not named and not flags and is_sure(name) and 1 < len(counts) <= 3:
            raise refuse(f"{name!r} may mark splits, but holds {listing(counts)} and not train, validation or test")
    for name in flags:
        marked = sum(count for value, count in values[name].items() if value in _TRUE)
        if words(name)[-1].endswith("valid") and 2 * marked > values[name].total():
            raise refuse(f"{name!r} is true for most rows, so it may not mark a validation split")
        if not _FLAG_FILLER & set(words(name)) and _has_other_flags(table, flags, sample):
            raise refuse(f"{name!r} may mark a split, or be one of several labels")


def _has_other_flags(table: Table, flags: Collection[str], sample: list[dict[str, Any]]) -> bool:
    others = ({cell_text(cells.get(name)).lower() for cells in sample} for name in table.columns if name not in flags)
    return sum(bool(found & _TRUE) and found <= _FLAG_VALUES for found in others) > 1
