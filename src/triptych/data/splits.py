"""Drawing part of a split, and carving validation and test splits out of train."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


def draw(strata: Iterable[str], count: int, seed: int) -> np.ndarray:
    """True for `count` random examples, among which each stratum has its share."""
    numbers: dict[str, int] = {}
    stratum = np.fromiter((numbers.setdefault(name, len(numbers)) for name in strata), np.int64)
    chosen = np.full(len(stratum), len(stratum) <= count)
    if len(stratum) > count:
        # Evenly spaced picks from a list that is sorted by stratum, and shuffled within each.
        order = np.lexsort((np.random.default_rng(seed).random(len(stratum)), stratum))
        chosen[order[(2 * np.arange(count) + 1) * len(stratum) // (2 * count)]] = True
    return chosen


def find_units(digests: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A number for each example, shared by those that must stay together: duplicates, and members of a group.

    A group of 0 is no group. The numbers follow the digests, so the order of the rows does not change a split.
    """
    distinct, texts = np.unique(digests, return_inverse=True)
    grouped = np.flatnonzero(groups)
    if not len(grouped):
        return texts
    names, members = np.unique(groups[grouped], return_inverse=True)
    nodes = len(distinct) + len(names)
    links = sparse.coo_array((np.ones(len(grouped)), (texts[grouped], len(distinct) + members)), shape=(nodes, nodes))
    return np.unique(connected_components(links, directed=False)[1][texts], return_inverse=True)[1]


def carve(
    units: np.ndarray, labels: sparse.csr_array, fractions: Sequence[float], seed: int
) -> tuple[np.ndarray, list[int]]:
    """Assigns each example to a held-out split, 0, 1, ..., or to train, -1, keeping each class's share.

    `labels` is (examples, classes). A class with too few units to give one to every split stays whole in train;
    such classes are returned too. Every class keeps an example in train.
    """
    membership = sparse.csr_array((np.ones(len(units), dtype=np.int64), (units, np.arange(len(units)))))
    by_unit = sparse.csr_array(membership @ labels)
    by_class = by_unit.tocsc()
    totals, unit_counts = by_unit.sum(0), np.diff(by_class.indptr)
    too_small = unit_counts <= len(fractions)
    is_free = by_unit @ too_small == 0
    assigned, in_train = np.full(by_unit.shape[0], -1), totals.copy()
    held = np.zeros((len(fractions), len(totals)), dtype=np.int64)
    random = np.random.default_rng(seed)
    # Rare classes choose first, as in iterative stratification (Sechidis et al., 2011).
    for label in np.argsort(totals, kind="stable"):
        candidates = iter(random.permutation(by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]]))
        for split, fraction in enumerate(fractions):
            wanted = max(1, round(fraction * totals[label]))
            while held[split, label] < wanted and (unit := next(candidates, None)) is not None:
                span = slice(by_unit.indptr[unit], by_unit.indptr[unit + 1])
                classes, counts = by_unit.indices[span], by_unit.data[span]
                # A unit that holds most of a class would leave too little of it to learn from.
                if is_free[unit] and (in_train[classes] > counts).all() and (2 * counts <= totals[classes]).all():
                    assigned[unit], is_free[unit] = split, False
                    in_train[classes] -= counts
                    held[split, classes] += counts
    return assigned[units], np.flatnonzero(too_small & (totals > 0)).tolist()
