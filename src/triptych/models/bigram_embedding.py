"""Vectors for pairs of neighbouring tokens, from a hashed table (Joulin et al., 2017)."""

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.text_embedding import TextEmbedding, TextModelConfig

MAX_BUCKETS = 2**24
_ROW_WIDTH = 8
"""Narrow, since the optimiser passes over the whole table at every step."""
_HASH_PRIME = 1_000_003
"""Stored models depend on it."""


class BigramEmbedding(TextEmbedding):
    """Adds to each token the vector of the pair that it ends. It takes whole sequences only."""

    def __init__(
        self, config: TextModelConfig, vocabulary_size: int, max_length: int, deviation: float, buckets: int
    ) -> None:
        super().__init__(config, vocabulary_size, max_length, deviation)
        self.pairs = nn.Embedding(buckets, _ROW_WIDTH)
        self.widen = nn.Linear(_ROW_WIDTH, config.core.width, bias=False)
        nn.init.zeros_(self.pairs.weight)  # A row that training never met adds nothing.
        nn.init.normal_(self.widen.weight, std=_ROW_WIDTH**-0.5)

    def look_up(self, tokens: Tensor) -> Tensor:
        previous = F.pad(tokens, (1, 0))[:, :-1]
        rows = (previous * _HASH_PRIME + tokens) % self.pairs.num_embeddings
        return self.tokens(tokens) + self.widen(self.pairs(rows))
