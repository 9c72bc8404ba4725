"""Numbers by layer, and by head or position. A hybrid's layers may differ in heads, so NaN fills what is missing."""

import math

import torch
from torch import Tensor


def by_layer(rows: dict[int, Tensor]) -> Tensor:
    table = torch.full((max(rows) + 1, max(map(len, rows.values()))), math.nan)
    for layer, row in rows.items():
        table[layer, : len(row)] = row
    return table


def cells(table: Tensor) -> list[tuple[int, int, float]]:
    """The layer, column and value of each that is not missing."""
    return [(layer, n, x) for layer, row in enumerate(as_lists(table)) for n, x in enumerate(row) if x is not None]


def as_lists(table: Tensor) -> list[list[float | None]]:
    """For JSON, which has no NaN."""
    return [[None if math.isnan(x) else x for x in row] for row in table.tolist()]
