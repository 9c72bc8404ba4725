"""Draws stratified samples, and carves a held-out split out of train."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


def draw(strata: Iterable[str], count: int, seed: int) -> np.ndarray:
    """Returns a mask of `count` random examples, among which each stratum has its share."""
    numbers: dict[str, int] = {}
    stratum = np.fromiter((numbers.setdefault(name, len(numbers)) for name in strata), np.int64)
    chosen = np.full(len(stratum), len(stratum) <= count)
    if len(stratum) > count:
        # Evenly spaced picks keep the shares, since the list is sorted by stratum and shuffled within each.
        order = np.lexsort((np.random.default_rng(seed).random(len(stratum)), stratum))
        chosen[order[(2 * np.arange(count) + 1) * len(stratum) // (2 * count)]] = True
    return chosen


def find_units(count: int, rows: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Numbers `count` examples so that those linked by marks share a unit. Example `rows[i]` has `marks[i]`."""
    distinct, places = np.unique(marks, return_inverse=True)
    nodes = count + len(distinct)
    links = sparse.coo_array((np.ones(len(rows), bool), (rows, count + places)), shape=(nodes, nodes))
    return np.unique(connected_components(links, directed=False)[1][:count], return_inverse=True)[1]


def in_drawing_order(units: np.ndarray, keys: np.ndarray, seed: int) -> np.ndarray:
    """Numbers the units in a random order that follows from their own keys.

    The order of the rows therefore changes no split, and an added example moves few others.
    """
    lowest = np.full(units.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, units, keys)
    # The finaliser of SplitMix64.
    mixed = lowest + np.uint64(0x9E3779B97F4A7C15 * (seed + 1) % 2**64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(np.argsort(mixed ^ (mixed >> 31), kind="stable"))[units]


def by_unit(units: np.ndarray, labels: sparse.csr_array) -> sparse.csr_array:
    """Sums an (examples, classes) matrix into (units, classes) counts."""
    membership = sparse.csr_array((np.ones(len(units), dtype=np.int64), (units, np.arange(len(units)))))
    return sparse.csr_array(membership @ labels)


def carve(units: np.ndarray, labels: sparse.csr_array, wanted: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Returns a mask of the examples in the lowest-numbered units that give each class its `wanted` count.

    `labels` is (examples, classes). A unit is taken only if all its examples are free. Every class keeps an example.
    """
    counts = by_unit(units, labels)
    by_class, totals = counts.tocsc().sorted_indices(), counts.sum(0)
    is_open = np.bincount(units, ~is_free) == 0
    taken, held = np.zeros(len(is_open), bool), np.zeros_like(totals)
    # Rare classes choose first, as in iterative stratification (Sechidis et al., 2011).
    for label in np.argsort(totals, kind="stable"):
        candidates = by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]]
        for unit in candidates[is_open[candidates] & ~taken[candidates]]:
            if held[label] >= wanted[label]:
                break
            span = slice(counts.indptr[unit], counts.indptr[unit + 1])
            classes, sizes = counts.indices[span], counts.data[span]
            # A unit that holds most of a class would leave too little of it to learn from.
            if (held[classes] + sizes < totals[classes]).all() and (2 * sizes <= totals[classes]).all():
                taken[unit] = True
                held[classes] += sizes
    return taken[units]
