"""Holds the order of mechanisms in one study against their order in another."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from triptych.studies.comparisons import Comparison, compare
from triptych.studies.records import Record
from triptych.studies.verdicts import BETTER, WORSE

SIGN_HEADER = ("pairs", "keep their sign", "are decided the other way")


class Pair(NamedTuple):
    """Two mechanisms of which the first study calls one better, as each study compares them."""

    first: Comparison
    second: Comparison

    @property
    def name(self) -> str:
        assert self.second.baseline
        return f"{self.second.record.label} against {self.second.baseline.label}"

    @property
    def keeps_sign(self) -> bool:
        return self.first.gap.mean * self.second.gap.mean > 0

    @property
    def is_decided_twice(self) -> bool:
        return self.second.verdict in (BETTER, WORSE)


def ordered_pairs(first: Sequence[Record], second: Sequence[Record], config: str, other_config: str) -> list[Pair]:
    """Lists the pairs that `first` puts in an order on `config`, by its first score. The control is left out.

    Each study's records are given whole, since all of a mechanism's scores share its chance of a false verdict.
    """
    names = [own.variant for own in second if own.config == other_config and not own.is_control]
    pairs = []
    for baseline, name in itertools.combinations(names, 2):
        small, large = _row(first, config, name, baseline), _row(second, other_config, name, baseline)
        if small and large and small.verdict in (BETTER, WORSE):
            pairs.append(Pair(small, large))
    return pairs


def sign_counts(pairs: Sequence[Pair]) -> list[str]:
    """Gives the cells under `SIGN_HEADER`."""
    kept = sum(pair.keeps_sign for pair in pairs)
    reversals = [pair.name for pair in pairs if pair.is_decided_twice and not pair.keeps_sign]
    return [str(len(pairs)), f"{kept} ({kept / len(pairs):.0%})" if pairs else "", "; ".join(reversals)]


def _row(records: Sequence[Record], config: str, name: str, baseline: str) -> Comparison | None:
    return next(
        (row for row in compare(records, baseline) if (row.record.config, row.record.variant) == (config, name)), None
    )
