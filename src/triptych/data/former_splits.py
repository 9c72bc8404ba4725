"""Reproduces the splits of a run stored in format 1 or 2, which needs them to resume and to be evaluated."""

import numpy as np
from scipy import sparse

from triptych.data.carving import COPIES, TEST, TRAIN, VALIDATION
from triptych.data.files.layout import SPLITS
from triptych.data.options import DataOptions
from triptych.data.splits import by_unit, find_units


def carve_as_formerly(
    assigned: np.ndarray, digests: np.ndarray, groups: np.ndarray, labels: sparse.csr_array, options: DataOptions
) -> list[str]:
    """Splits as formats 1 and 2 did: only exact copies, and rows with the same nonzero group, stay together."""
    rows = np.flatnonzero(assigned == TRAIN)
    missing = [split for split in (VALIDATION, TEST) if split not in assigned]
    missing = [split for split in missing if split == TEST or options.carves_validation(len(rows))]
    fractions = [min(getattr(options, f"{SPLITS[s]}_fraction"), options.max_held_out / len(rows)) for s in missing]
    distinct, texts = np.unique(digests[rows], return_inverse=True)
    grouped = np.flatnonzero(groups[rows])
    units = find_units(len(distinct), texts[grouped], groups[rows][grouped])[texts]
    chosen = _carve(units, labels[rows], fractions, options.split_seed)
    if chosen.max() < 0 and not groups.any() and len(rows) >= COPIES * len(distinct):
        chosen = _carve(np.arange(len(rows)), labels[rows], fractions, options.split_seed)
    for number, split in enumerate(missing):
        assigned[rows[chosen == number]] = split
    return [SPLITS[split] for split in missing]


def _carve(units: np.ndarray, labels: sparse.csr_array, fractions: list[float], seed: int) -> np.ndarray:
    """Gives each example an index into `fractions`, or -1 for train. One shuffle of each class serves all splits."""
    counts = by_unit(units, labels)
    by_class, totals = counts.tocsc(), counts.sum(0)
    is_free = counts @ (np.diff(by_class.indptr) <= len(fractions)) == 0
    assigned, in_train = np.full(counts.shape[0], -1), totals.copy()
    held, random = np.zeros((len(fractions), len(totals)), dtype=np.int64), np.random.default_rng(seed)
    for label in np.argsort(totals, kind="stable"):
        candidates = iter(random.permutation(by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]]))
        for split, fraction in enumerate(fractions):
            wanted = max(1, round(fraction * totals[label]))
            while held[split, label] < wanted and (unit := next(candidates, None)) is not None:
                span = slice(counts.indptr[unit], counts.indptr[unit + 1])
                classes, sizes = counts.indices[span], counts.data[span]
                if is_free[unit] and (in_train[classes] > sizes).all() and (2 * sizes <= totals[classes]).all():
                    assigned[unit], is_free[unit] = split, False
                    in_train[classes] -= sizes
                    held[split, classes] += sizes
    return assigned[units]
