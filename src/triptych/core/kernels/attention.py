"""Computes attention in tiles on a CPU, as FlashAttention does (Dao et al., 2022), with any recorded score and mask.

A tile has a row for each key, and its queries lie along the vector's lanes, so the softmax never sums across lanes.
No score outlives its tile: the backward pass computes it again from each query's largest score and its sum.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triptych.core.kernels import dropout
from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, loop, when
from triptych.core.kernels.compiler.functions import exp, log, sigmoid
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import copy, fill, multiply, transpose, widest_row
from triptych.core.kernels.compiler.values import FLOAT, INT32, Value, as_value, lanes, maximum, minimum, where
from triptych.core.kernels.evaluation import Evaluation
from triptych.core.kernels.formula import Step
from triptych.core.kernels.fused import Fused
from triptych.core.kernels.rows import heads_side_by_side
from triptych.core.kernels.torch_evaluation import evaluate
from triptych.errors import require

_KEYS = 64
_SLOWNESS = {16: 1.5, 32: 1.15, 64: 1.0}
_LOWEST = torch.finfo(torch.float32).min
WIDEST = 512


class Rule(NamedTuple):
    """Holds what is compiled in. The formulas take the inputs `score`, `batch`, `head`, `query` and `key`."""

    score: Step
    visible: Step | None
    causal: bool
    is_sparse: bool
    """Each tile is first searched for a visible key."""
    is_sigmoid: bool


class Call(NamedTuple):
    """Holds what may change from call to call."""

    scale: float
    reach: int
    """No query sees a key that is further away than this, unless one of them is a global token."""
    global_tokens: int
    dropout: float | None
    seed: int


class _Sizes(NamedTuple):
    key: int
    value: int
    queries: int


class _Attend(Fused):
    """Takes query, key, value, sinks, a Rule, a Call and the arguments of its formulas."""

    def plain(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> Tensor:
        """Holds every score. It serves second derivatives, and other callers have plain tiles of their own."""
        rule, call, *arguments = rest
        scores = call.scale * query @ key.mT
        places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        inputs = dict(zip(("batch", "head", "query", "key", "score"), (*places, scores), strict=True))
        visible = torch.tensor(True) if rule.visible is None else evaluate(rule.visible, inputs, arguments)
        visible = visible.expand_as(scores)
        scores = evaluate(rule.score, inputs, arguments).where(visible, -math.inf)
        if rule.is_sigmoid:
            weights = (scores - visible.sum(-1, keepdim=True).clamp(min=1).log()).sigmoid()
        else:  # A sink that takes no share still keeps a query that sees no key from NaN.
            sink = torch.tensor(_LOWEST) if sinks is None else sinks.clamp(min=_LOWEST)[:, None, None]
            weights = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], dim=-1).softmax(-1)[..., :-1]
        if call.dropout is not None:
            weights = dropout.Drop.apply(weights.mT, call.dropout, call.seed).mT
        return weights @ value

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, rule: Rule, call: Call, *arguments: Any
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        (batch, heads, queries, _), keys, sizes = query.shape, key.shape[2], _sizes(query, value)
        tiles = -(-queries // sizes.queries)
        output = heads_side_by_side((batch, heads, queries, sizes.value), value.dtype)
        norms = torch.empty(batch, heads, 2, tiles * sizes.queries, dtype=torch.float32)
        fault = torch.zeros(1, dtype=torch.int32) if any(isinstance(x, Tensor) for x in arguments) else None
        shared = heads, queries, keys, *call, query, key, value, output, norms, fault
        cost = sizes.queries * keys * sizes.key // 2
        _forward(batch * heads * tiles, cost, sinks, *shared, *arguments, rule=rule, sizes=sizes)
        require(fault is None or not fault, "A score_mod or mask_mod indexes a tensor beyond its end.")
        return output, (output, norms)

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any
    ) -> tuple[Tensor | None, ...]:
        rule, call, *arguments, output, norms = rest
        (batch, heads, queries, _), keys, sizes = query.shape, key.shape[2], _sizes(query, value)
        found = [heads_side_by_side(x.shape, x.dtype) for x in (query, key, value)]
        d_sinks = None if sinks is None else torch.zeros(batch, heads, 1, dtype=torch.float32)
        is_learned = [isinstance(x, Tensor) and x.requires_grad for x in arguments]
        tables = [
            torch.zeros(x.shape, dtype=torch.float32) if is_it else None
            for x, is_it in zip(arguments, is_learned, strict=True)
        ]
        shared = heads, queries, keys, *call, query, key, value, output, norms, None
        own = sinks, gradient, *found, d_sinks
        _backward(batch * heads, queries * keys * sizes.key, *own, *shared, *arguments, *tables, rule=rule, sizes=sizes)
        return *found, None if d_sinks is None else d_sinks.sum((0, 2)), None, None, *tables


attend = _Attend()


def _sizes(query: Tensor, value: Tensor) -> _Sizes:
    """Chooses how many queries a tile has. Wider tiles are faster for each lane, but the last leaves more idle."""
    costs = {width: slowness * width * math.ceil(query.shape[2] / width) for width, slowness in _SLOWNESS.items()}
    return _Sizes(
        query.shape[3], value.shape[3], min((width for width in costs if width <= widest_row()), key=costs.__getitem__)
    )


class _Tiles:
    """Holds what the two passes share: a tile of queries, the walk over the keys that it sees, and their scores."""

    def __init__(self, shared: tuple[Any, ...], rule: Rule, sizes: _Sizes) -> None:
        self.heads, self.queries, self.keys, self.scale, self.reach, self.global_tokens, self.rate, self.seed = shared[
            :8
        ]
        self.query, self.key, self.value, self.output, self.norms, self.faults, *self.arguments = shared[8:]
        self.rule, self.sizes, self.fault = rule, sizes, Variable(False)
        self.query_rows, self.query_columns = scratch(sizes.queries, sizes.key), scratch(sizes.key, sizes.queries)
        self.key_rows, self.value_rows = scratch(_KEYS, sizes.key), scratch(_KEYS, sizes.value)
        self.scores = scratch(_KEYS, sizes.queries)

    def choose(self, head: Value, first: Value) -> None:
        """Loads the tile of queries that starts at `first`. `head` counts through the whole batch."""
        self.head, self.owner, self.first = head, (head // self.heads, head % self.heads), first
        self.count = minimum(self.queries - first, self.sizes.queries)
        self.start = first + self.keys - self.queries
        # Lanes past the last query repeat it, so that the formulas meet no position or score that is not real.
        self.positions = minimum(lanes(self.sizes.queries), (self.count - 1).to(INT32)) + first.to(INT32)
        self.tables = [x[self.owner] if isinstance(x, Array) else x for x in self.arguments]
        for row in loop(self.sizes.queries):
            query = self.query[self.owner][first + minimum(row, self.count - 1)]
            self.query_rows[row].store(query.load(self.sizes.key) * self.scale)
        transpose(self.query_columns, self.query_rows, self.sizes.queries, self.sizes.key)

    def load(self, rows: Array, columns: Array, source: Array, width: int) -> None:
        copy(rows, source[self.owner].at(self.first), self.count, width)
        fill(rows, self.count, self.sizes.queries, width)
        transpose(columns, rows, self.sizes.queries, width)

    def store(self, target: Array, rows: Array, columns: Array, width: int, scale: Value | None = None) -> None:
        transpose(rows, columns, width, self.sizes.queries)
        copy(target[self.owner].at(self.first), rows, self.count, width, scale)

    def near_keys(self) -> Iterator[tuple[Value, Value]]:
        """Yields the first key and the count of each tile within reach."""
        end = self.start + self.count
        stop = minimum((end + 7) & -8, self.keys) if self.rule.causal else self.keys
        for top in loop(0, stop, _KEYS):
            is_near = (top < end + self.reach) & (top + _KEYS + self.reach > self.start)
            with when(is_near | (minimum(top, self.start) < self.global_tokens)):
                yield top, minimum(stop - top, _KEYS)

    def seen_keys(self) -> Iterator[tuple[Value, Value]]:
        """Yields each tile that has a visible key, once its keys, values and raw scores are loaded."""
        for top, count in self.near_keys():
            is_seen = Variable(not self.rule.is_sparse)
            if self.rule.is_sparse:
                for row in loop(count):
                    with when(~is_seen.value):
                        is_seen.value = self.visible(self.evaluation(top + row)).any()
            with when(is_seen.value):
                copy(self.key_rows, self.key[self.owner].at(top), count, self.sizes.key)
                copy(self.value_rows, self.value[self.owner].at(top), count, self.sizes.value)
                multiply(self.scores, self.key_rows, self.query_columns, count, self.sizes.key, self.sizes.queries)
                yield top, count

    def evaluation(self, key: Value, score: Value | None = None) -> Evaluation:
        batch, head = (index.to(INT32) for index in self.owner)
        inputs = {"batch": batch, "head": head, "query": self.positions, "key": key.to(INT32)}
        return Evaluation(inputs if score is None else inputs | {"score": score}, self.tables, self.fault)

    def visible(self, evaluation: Evaluation) -> Value:
        return as_value(True if self.rule.visible is None else evaluation[self.rule.visible], self.sizes.queries)

    def final_score(self, evaluation: Evaluation) -> Value:
        return where(self.visible(evaluation), evaluation[self.rule.score], -math.inf)

    def dropped(self, weights: Value, key: Value) -> Value:
        if self.rate is None:
            return weights
        return weights * dropout.factors(
            dropout.row_hash(self.seed, self.head * self.keys + key), self.positions, self.rate
        )


@Kernel
def _forward(items: Iterator[Value], sinks: Array | None, *shared: Any, rule: Rule, sizes: _Sizes) -> None:
    tiles, width = _Tiles(shared, rule, sizes), sizes.queries
    output_rows, output_columns = scratch(width, sizes.value), scratch(sizes.value, width)
    count_of_tiles = (tiles.queries + (width - 1)) // width
    for item in items:
        # Early and late tiles take turns, so that threads get equal shares of a causal triangle.
        turn = item % count_of_tiles
        tiles.choose(item // count_of_tiles, where(turn % 2 == 0, turn // 2, count_of_tiles - 1 - turn // 2) * width)
        fill(output_columns, 0, sizes.value, width)
        sink = as_value(-math.inf) if sinks is None else sinks[tiles.owner[1]].load()
        shift = Variable(maximum(sink, _LOWEST), width)
        total = Variable(1.0 if rule.is_sigmoid else exp(sink - shift.value), width)
        if rule.is_sigmoid:
            seen = Variable(0.0, width)
            for top, count in tiles.near_keys():
                for key in loop(top, top + count):
                    seen.value += tiles.visible(tiles.evaluation(key)).to(FLOAT)
            shift.value = log(maximum(seen.value, 1.0))
        for top, count in tiles.seen_keys():
            before = shift.value
            for row in loop(count):
                score = tiles.final_score(tiles.evaluation(top + row, tiles.scores[row].load(width)))
                tiles.scores[row].store(score)
                if not rule.is_sigmoid:
                    shift.value = maximum(shift.value, score)
            if not rule.is_sigmoid:
                shrinkage = exp(before - shift.value)
                total.value *= shrinkage
                copy(output_columns, output_columns, sizes.value, width, shrinkage)
            for row in loop(count):
                weights = (sigmoid if rule.is_sigmoid else exp)(tiles.scores[row].load(width) - shift.value)
                tiles.scores[row].store(tiles.dropped(weights, top + row))
                if not rule.is_sigmoid:
                    total.value += weights
            multiply(output_columns, tiles.value_rows.T, tiles.scores, sizes.value, count, width, add=True)
        factor = where(total.value == 0, 0.0, 1 / total.value)
        copy(output_columns, output_columns, sizes.value, width, factor)
        tiles.store(tiles.output, output_rows, output_columns, sizes.value)
        tiles.norms[tiles.owner][0, tiles.first].store(shift.value)
        tiles.norms[tiles.owner][1, tiles.first].store(factor)
    if tiles.faults is not None:
        with when(tiles.fault.value):
            tiles.faults.store(1)


@Kernel
def _backward(
    items: Iterator[Value],
    sinks: Array | None,
    d_output: Array,
    d_query: Array,
    d_key: Array,
    d_value: Array,
    d_sinks: Array,
    *shared: Any,
    rule: Rule,
    sizes: _Sizes,
) -> None:
    tiles, width, K, V = _Tiles(shared, rule, sizes), sizes.queries, sizes.key, sizes.value
    d_keys, d_values = scratch(tiles.keys + 8, K), scratch(tiles.keys + 8, V)
    d_output_rows, d_output_columns, output_columns = scratch(width, V), scratch(V, width), scratch(V, width)
    d_query_columns, d_scores = scratch(K, width), scratch(_KEYS, width)
    for item in items:
        fill(d_keys, 0, tiles.keys + 8, K)
        fill(d_values, 0, tiles.keys + 8, V)
        for first in loop(0, tiles.queries, width):
            tiles.choose(item, first)
            d_tables = tiles.tables[len(tiles.tables) // 2 :]
            tiles.load(d_output_rows, output_columns, tiles.output, V)
            tiles.load(d_output_rows, d_output_columns, d_output, V)
            shift, factor = (tiles.norms[tiles.owner][row, first].load(width) for row in range(2))
            # The softmax takes the weighted mean of the weights' gradients from each of them.
            mean = Variable(0.0, width)
            for row in loop(V):
                mean.value += output_columns[row].load(width) * d_output_columns[row].load(width)
            if sinks is not None:
                d_sinks[tiles.owner].add(-(exp(sinks[tiles.owner[1]].load() - shift) * factor * mean.value).sum())
            fill(d_query_columns, 0, K, width)
            for top, count in tiles.seen_keys():
                multiply(d_scores, tiles.value_rows, d_output_columns, count, V, width)
                for row in loop(count):
                    evaluation = tiles.evaluation(top + row, tiles.scores[row].load(width))
                    score = tiles.final_score(evaluation) - shift
                    weights = sigmoid(score) if rule.is_sigmoid else exp(score) * factor
                    d = tiles.dropped(d_scores[row].load(width), top + row)
                    d = weights * (d * (1 - weights) if rule.is_sigmoid else d - mean.value)
                    tiles.scores[row].store(tiles.dropped(weights, top + row))
                    d_scores[row].store(evaluation.gradients(rule.score, d, d_tables).get("score", 0.0), width)
                multiply(d_values.at(top), tiles.scores, d_output_rows, count, tiles.count, V, add=True)
                multiply(d_keys.at(top), d_scores, tiles.query_rows, count, tiles.count, K, add=True)
                multiply(d_query_columns, tiles.key_rows.T, d_scores, K, count, width, add=True)
            tiles.store(d_query, tiles.query_rows, d_query_columns, K, tiles.scale)
        owner = item // tiles.heads, item % tiles.heads
        copy(d_key[owner], d_keys, tiles.keys, K)
        copy(d_value[owner], d_values, tiles.keys, V)
