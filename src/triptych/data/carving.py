"""Assigns each example to a split, so that no held-out example is a copy of a training one or shares its group."""

import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from triptych.data.files.layout import SPLITS
from triptych.data.reader import Reader
from triptych.data.splits import by_unit, carve, draw, in_drawing_order
from triptych.errors import InputError, listing, require

TRAIN, VALIDATION, TEST = range(len(SPLITS))
UNUSED = -1
COPIES = 5
"""Data with this many copies of each example, on average, is taken for toy data that only tries the program."""
_ALLOW_SEEN = "Give new examples or, to score on these all the same, set --data.allow_seen true."


@dataclass(frozen=True)
class Rows:
    """Holds what splitting needs to know about each example."""

    keys: np.ndarray
    """Each example's first hash, which decides its split."""
    units: np.ndarray
    """Copies of an example, and the members of a group, share a unit number. A unit stays in one split."""
    is_seen: np.ndarray
    """It is true for the examples that the run's starting model was trained on."""
    has_seen_group: np.ndarray
    labels: sparse.csr_array
    classes: list[str]
    grouped_by: list[str]


def carve_missing(assigned: np.ndarray, rows: Rows, reader: Reader[Any]) -> list[str]:
    """Moves rows of `assigned` from train to each split that the data lacks, and returns those splits."""
    options = reader.options
    lacking = [split for split in (VALIDATION, TEST) if split not in assigned]
    for split in {VALIDATION, TEST}.difference(lacking):
        assigned[(assigned == split) & rows.is_seen] = UNUSED
        require(split in assigned, f"model.pretrained was trained on all of the {SPLITS[split]} split. {_ALLOW_SEEN}")
    if not lacking:
        return []
    pool = np.flatnonzero(assigned == TRAIN)
    is_copies = not rows.grouped_by and len(pool) >= COPIES * (distinct := len(np.unique(rows.units[pool])))
    units = rows.units
    too_small = _too_small(units[pool], rows.labels[pool], len(lacking))
    if is_copies and too_small[rows.labels[pool].sum(0) > 0].all() and len(np.unique(rows.keys[pool])) == distinct:
        units = np.arange(len(units))
        too_small = _too_small(units[pool], rows.labels[pool], len(lacking))
        reader.report.warn(
            f"The {len(pool):,} examples are copies of only {distinct:,}, which are in every split. The scores "
            "say nothing of new examples."
        )
    units = in_drawing_order(units, rows.keys, options.split_seed)
    is_seen = np.isin(units, units[rows.is_seen | rows.has_seen_group])
    is_free = ~is_seen & (rows.labels @ too_small == 0)

    def hold_out(split: int, among: np.ndarray, share_of_free: float = 1.0) -> None:
        """Moves examples from train to `split`. Test is taken first, so no validation setting can change it."""
        fraction = min(getattr(options, f"{SPLITS[split]}_fraction"), options.max_held_out / len(among))
        wanted = np.maximum(1, np.round(fraction * rows.labels[among].sum(0)))
        left = among[assigned[among] == TRAIN]
        if is_seen.any():
            wanted = np.minimum(wanted, np.ceil(share_of_free * rows.labels[left[is_free[left]]].sum(0)))
        chosen = carve(units[left], rows.labels[left], wanted, is_free[left])
        if not chosen.any():
            raise InputError(_why_no_split(SPLITS[split], among, int(is_seen[among].sum()), rows, reader))
        assigned[left[chosen]] = split

    trained = min(len(pool), options.max_train or len(pool))
    carved = [split for split in lacking if split == TEST or options.carves_validation(trained)]
    if TEST in carved:
        validation = options.validation_fraction * (VALIDATION in carved)
        hold_out(TEST, pool, options.test_fraction / (options.test_fraction + validation))
        if options.max_train:
            pool = _keep_max_train(assigned, units, rows, reader)
    if VALIDATION in carved:
        hold_out(VALIDATION, pool)
    if small := [name for name, is_small in zip(rows.classes, too_small, strict=True) if is_small and name and carved]:
        reader.report.warn(
            f"Too small to split, and so only in train: the class{'es' * (len(small) > 1)} {listing(small)}."
        )
    return [SPLITS[split] for split in carved]


def _too_small(units: np.ndarray, labels: sparse.csr_array, splits: int) -> np.ndarray:
    """Returns True for each class that has too few units to give one to every split."""
    return np.diff(by_unit(units, labels).tocsc().indptr) <= splits


def _keep_max_train(assigned: np.ndarray, units: np.ndarray, rows: Rows, reader: Reader[Any]) -> np.ndarray:
    """Keeps data.max_train of what the test split has left. Each class keeps an example, since it has an output."""
    options, left = reader.options, np.flatnonzero(assigned == TRAIN)
    left = left[np.lexsort((rows.keys[left], units[left]))]
    labels, by_class = rows.labels[left], rows.labels[left].tocsc().sorted_indices()
    firsts = np.unique(by_class.indices[by_class.indptr[:-1][np.diff(by_class.indptr) > 0]])
    assert options.max_train is not None
    require(len(firsts) <= options.max_train, f"data.max_train must be at least {len(firsts):,}, one for each class.")
    others = np.setdiff1d(np.arange(len(left)), firsts)
    strata = (str(labels.indices[labels.indptr[row] : labels.indptr[row + 1]].tolist()) for row in others)
    assigned[left[others[~draw(strata, options.max_train - len(firsts), options.split_seed)]]] = UNUSED
    return np.flatnonzero(assigned == TRAIN)


def _why_no_split(split: str, among: np.ndarray, seen: int, rows: Rows, reader: Reader[Any]) -> str:
    path = reader.options.path
    if seen:
        return (
            f"model.pretrained was trained on {seen:,} of the {len(among):,} examples in {path}, or on their groups. "
            f"The rest are too few for a {split} split. {_ALLOW_SEEN}"
        )
    hint = reader.least_needed
    if rows.grouped_by[1:]:
        choices = " or ".join(f"--data.group_column {shlex.quote(name)}" for name in rows.grouped_by)
        hint = f"Rows that share any of {listing(rows.grouped_by)} stay together: choose one, with {choices}."
    elif rows.grouped_by:
        hint = f"Rows with the same {listing(rows.grouped_by)} stay together, unless --data.group_column is false."
    elif len(np.unique(rows.units[among])) < len(np.unique(rows.keys[among])):
        hint = "Examples that the model cannot tell apart count as one: is data.max_length too short?"
    return (
        f"{path} has too few distinct {'groups' if rows.grouped_by else 'examples'}"
        f"{' of each class' if len(rows.classes) > 1 else ''} to carve a {split} split from its {len(among):,} rows. "
        f"{hint}"
    ).rstrip()
