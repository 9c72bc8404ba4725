"""Builds tables with a row for each layer. A hybrid's layers may differ in heads, so NaN fills the missing cells."""

import math

import torch
from torch import Tensor


def by_layer(rows: dict[int, Tensor]) -> Tensor:
    table = torch.full((max(rows) + 1, max(map(len, rows.values()))), math.nan)
    for layer, row in rows.items():
        table[layer, : len(row)] = row
    return table


def cells(table: Tensor) -> list[tuple[int, int, float]]:
    """Lists the layer, column and value of each cell that is not missing."""
    return [(layer, n, x) for layer, row in enumerate(as_lists(table)) for n, x in enumerate(row) if x is not None]


def as_lists(table: Tensor) -> list[list[float | None]]:
    """Converts a table to lists with None for NaN, which JSON lacks."""
    return [[None if math.isnan(x) else x for x in row] for row in table.tolist()]
