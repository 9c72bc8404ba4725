from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import KeyValueCache, Stack, Visibility
from triptych.core.linear import linear
from triptych.models.text_embedding import TextEmbedding, TextModelConfig
from triptych.models.token_loss import Head
from triptych.preprocessing.description import LanguageModelDescription


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig(TextModelConfig):
    tie_embeddings: bool = True
    """Use the embedding table as the output layer too."""


class LanguageModel(nn.Module):
    """A decoder alone (Radford et al., 2019)."""

    def __init__(
        self, config: LanguageModelConfig, data: LanguageModelDescription, decoder: Stack | None = None
    ) -> None:
        super().__init__()
        core = config.core
        self.embedding = TextEmbedding(config, data.vocabulary_size, data.max_length, deviation=0.02)
        self.decoder = decoder or Stack(core, decoder=True)
        self.output = None if config.tie_embeddings else nn.Linear(core.width, data.vocabulary_size, bias=False)

    def forward(self, tokens: Tensor, head: Head = F.linear) -> Tensor:
        """(batch, tokens) ids → logits of each one's successor, (batch, tokens, vocabulary), or what `head` gives."""
        return head(self.features(tokens), self.output_table)

    def features(self, tokens: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        x = self.embedding(tokens, start=cache.length if cache else 0)
        return self.decoder(x, Visibility(causal=True), cache=cache)

    @property
    def output_table(self) -> Tensor:
        return (self.embedding.tokens if self.output is None else self.output).weight


class LanguageModelStepper:
    """Continues a batch of texts with a cache. Once the model's length is used up, it goes on from the later half."""

    def __init__(self, model: LanguageModel, max_length: int) -> None:
        self._model, self._max_length = model, max_length
        self._cache, self._forgotten = KeyValueCache(), 0

    def step(self, history: Tensor) -> Tensor:
        if history.shape[1] - self._forgotten > self._max_length:
            self._cache, self._forgotten = KeyValueCache(), history.shape[1] - self._max_length // 2
        unseen = history[:, self._forgotten + self._cache.length :]
        return linear(self._model.features(unseen, self._cache)[:, -1], self._model.output_table).log_softmax(-1)

    def select(self, rows: Tensor) -> None:
        self._cache.select(rows)
