from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from triptych.core.documents import Documents


@dataclass(frozen=True)
class Visibility:
    """Describes what each query may attend to, so that a back end can avoid building the mask as a matrix.

    Its methods take the indices of some queries and keys within the sequence.
    """

    key_mask: Tensor | None = None
    """This (batch, keys) mask is True for a key that may be attended to, and False for padding."""
    causal: bool = False
    """If this is True, a query cannot see later keys."""
    window: int | None = None
    """Keys further away than this, along any axis, are hidden."""
    grid: tuple[int, int] | None = None
    """Holds the numbers of rows and columns, if the tokens are an image's patches."""
    global_tokens: int = 0
    """This many leading tokens, such as CLS, have no position: they see, and are seen by, everything."""
    position_bias: Callable[[Tensor, bool], Tensor] | None = None
    """Maps (queries, keys, axes) offsets, and `causal`, to a (heads, queries, keys) bias for the scores."""
    score_bias: Callable[[Tensor, Tensor], Tensor] | None = None
    """Maps the indices of queries and keys to a (batch, heads, queries, keys) bias, which may depend on the input.

    If it has a method `at(batch, head, query, key)` that gives one entry, the kernels compute it.
    """
    documents: Documents | None = None
    """With this, a causal block runs its mixer on each document alone. The mixer itself always gets None here."""

    @property
    def reach(self) -> int | None:
        """Returns how many places apart in the sequence a query and a key within its window can be."""
        return None if self.window is None else self.window * (1 if self.grid is None else self.grid[1] + 1)

    @property
    def has_window_or_bias(self) -> bool:
        return self.window is not None or self.position_bias is not None or self.score_bias is not None

    def without_padding(self, x: Tensor) -> Tensor:
        """Zeroes padding in a (batch, ..., tokens, width) tensor that holds the last tokens of the sequence."""
        if self.key_mask is None:
            return x
        real = self.key_mask[:, self.key_mask.shape[1] - x.shape[-2] :, None]
        return x.where(real[(slice(None), *[None] * (x.ndim - 3))], 0)

    def as_scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns mask and biases as one term to add to (batch, heads, queries, keys) scores.

        A hidden key gets -inf.
        """
        where = places(query, key)
        mask, bias = self.mask(*where), self.bias(*where)
        term = query.new_zeros(1, 1, query.shape[-2], key.shape[-2]) + (0 if bias is None else bias.to(query.dtype))
        return term if mask is None else term.masked_fill(~mask, -torch.inf)

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        """Returns True where a query may see a key, or None if all do.

        It broadcasts to (batch, heads, queries, keys).
        """
        conditions = [] if self.key_mask is None else [self.key_mask[:, None, None, keys]]
        if self.causal:
            conditions.append((keys <= queries[:, None])[None, None])
        if self.window is not None:
            is_near = self._offsets(queries, keys).abs().amax(-1) <= self.window
            conditions.append((is_near | self._is_global(queries, keys))[None, None])
        return reduce(torch.logical_and, conditions) if conditions else None

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        """Returns the bias to add to the scores, or None. It broadcasts to (batch, heads, queries, keys)."""
        terms = [] if self.score_bias is None else [self.score_bias(queries, keys)]
        if self.position_bias is not None:
            terms.append(self.position_bias(self._offsets(queries, keys), self.causal)[None])
        return reduce(torch.add, terms).masked_fill(self._is_global(queries, keys), 0) if terms else None

    def coordinates(self, tokens: Tensor) -> Tensor:
        """Returns (tokens, axes): each token's position, or its row and column. Global tokens are at the origin."""
        index = (tokens - self.global_tokens).clamp(min=0)
        return (
            index[:, None] if self.grid is None else torch.stack([index // self.grid[1], index % self.grid[1]], dim=1)
        )

    def _offsets(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.coordinates(keys) - self.coordinates(queries)[:, None]

    def _is_global(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys < self.global_tokens) | (queries[:, None] < self.global_tokens)


def places(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices of all queries and keys.

    With more keys than queries, as in decoding, the queries are last.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    return torch.arange(keys - queries, keys, device=key.device), torch.arange(keys, device=key.device)
