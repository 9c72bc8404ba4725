"""Plans which examples go in which batch. The plan is global: devices share its batches, and never change them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

_BATCHES_SORTED_TOGETHER = 50


class Shard(NamedTuple):
    """One rank's part of a batch."""

    rows: np.ndarray
    scale: float
    """The rank's summed loss is multiplied by this, so that a step's shards add up to its mean. 0 marks a filler."""
    units: int = 0
    """Counts the examples or target tokens in the whole batch."""
    shards_per_step: int = 1
    """The plan assumed this many shards in an optimiser step: the ranks times the accumulated batches."""
    seed: int = 0
    """Seeds the shard's augmentation and dropout."""
    task: str = ""
    """In joint training, this names the task that the rows belong to."""
    epoch: int = 0


class Plan(Protocol):
    def __len__(self) -> int: ...

    def shards(
        self, seed: int, epoch: int, *, start: int = 0, accumulate: int = 1, rank: int = 0, ranks: int = 1
    ) -> Iterator[Shard]: ...


class BatchPlan(ABC):
    """Derives each epoch's batches from the seed and the epoch alone. Every epoch has the same number of batches."""

    def __init__(self, rows: np.ndarray, units: np.ndarray | None = None) -> None:
        """`units` holds, for each of `rows`, how many terms it adds to the loss. Default: one."""
        self.rows = rows
        self.units = np.ones(len(rows), dtype=np.int64) if units is None else units

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _draw(self, random: np.random.Generator) -> list[np.ndarray]:
        """Draws one epoch's batches, as positions in `rows`."""

    def shards(
        self, seed: int, epoch: int, *, start: int = 0, accumulate: int = 1, rank: int = 0, ranks: int = 1
    ) -> Iterator[Shard]:
        """Yields a rank's shards of an epoch, from batch `start` on. `accumulate` batches make an optimiser step."""
        batches = self._draw(np.random.default_rng([seed, epoch]))
        units = [int(self.units[batch].sum()) for batch in batches]
        for number in range(start, len(batches)):
            first = number - number % accumulate
            mine = batches[number][rank::ranks]
            # A rank that a small batch leaves empty still has to join the gradient exchange.
            scale = 1 / sum(units[first : first + accumulate]) if len(mine) else 0.0
            shard_seed = int(np.random.SeedSequence([seed, epoch, number, rank]).generate_state(1)[0])
            rows = self.rows[mine if len(mine) else batches[number][:1]]
            yield Shard(rows, scale, units[number], ranks * accumulate, shard_seed, epoch=epoch)


class ExamplePlan(BatchPlan):
    """Makes batches of a fixed number of examples. Given `lengths`, it puts similar lengths together."""

    def __init__(
        self, rows: np.ndarray, batch_size: int, lengths: np.ndarray | None = None, units: np.ndarray | None = None
    ) -> None:
        super().__init__(rows, units)
        self.batch_size, self.lengths = batch_size, lengths

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def _draw(self, random: np.random.Generator) -> list[np.ndarray]:
        order = random.permutation(len(self.rows))
        if self.lengths is not None:
            # Sorting within pools, and not overall, gives an example other batch mates in each epoch.
            pool = self.batch_size * min(_BATCHES_SORTED_TOGETHER, max(1, len(self) // 8))
            order = order[np.lexsort((self.lengths[order], np.arange(len(order)) // pool))]
        return _shuffled(np.split(order, range(self.batch_size, len(order), self.batch_size)), random)


class TokenPlan(BatchPlan):
    """Makes batches of similar lengths, each with as many examples as fit in a token budget, padding included."""

    def __init__(self, rows: np.ndarray, budget: int, lengths: np.ndarray, units: np.ndarray) -> None:
        super().__init__(rows, units)
        self.lengths = lengths
        # The cuts depend on the sorted lengths alone, so randomness decides only among examples of equal length.
        self.cuts: list[int] = []
        start = 0
        for position, length in enumerate(np.sort(lengths).tolist()):
            if position > start and (position - start + 1) * length > budget:
                self.cuts.append(start := position)

    def __len__(self) -> int:
        return len(self.cuts) + 1

    def _draw(self, random: np.random.Generator) -> list[np.ndarray]:
        order = np.lexsort((random.random(len(self.rows)), self.units, self.lengths))
        return _shuffled(np.split(order, self.cuts), random)


def evaluation_shards(rows: np.ndarray, batch_size: int, rank: int = 0, ranks: int = 1) -> list[Shard]:
    """Deals whole batches out to the ranks in turn, so that batches are the same on any number of ranks.

    Filler shards give every rank the same number.
    """
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    mine = [Shard(batch, 1.0) for batch in batches[rank::ranks]]
    return mine + [Shard(rows[:1], 0.0)] * (math.ceil(len(batches) / ranks) - len(mine))


def _shuffled(batches: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
    return [batches[i] for i in random.permutation(len(batches))]
