from dataclasses import dataclass, field, replace

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import KeyValueCache, Stack, Visibility
from triptych.core.config import MAX_LAYERS
from triptych.decoding.beam import SearchConfig
from triptych.errors import require_range
from triptych.models.text_embedding import TextEmbedding, TextModelConfig
from triptych.preprocessing.description import TranslationDescription


@dataclass(frozen=True, kw_only=True)
class TranslatorConfig(TextModelConfig):
    decoder_layers: int | None = None
    """Blocks in the decoder. Default: as many as in the encoder."""
    tie_embeddings: bool = True
    """Use the embedding table as the output layer too."""
    search: SearchConfig = field(default_factory=SearchConfig)

    def __post_init__(self) -> None:
        require_range(self, "model.", "decoder_layers", low=1, high=MAX_LAYERS)


class Translator(nn.Module):
    """An encoder and a decoder. One embedding table serves the source and the target."""

    def __init__(self, config: TranslatorConfig, data: TranslationDescription, encoder: Stack | None = None) -> None:
        super().__init__()
        core = config.core
        self.pad = data.control.pad
        self.embedding = TextEmbedding(config, data.vocabulary_size, data.max_length, deviation=core.width**-0.5)
        self.encoder = encoder or Stack(core)
        self.decoder = Stack(replace(core, layers=config.decoder_layers or core.layers), cross=True)
        self.output = None if config.tie_embeddings else nn.Linear(core.width, data.vocabulary_size, bias=False)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Logits of each target token's successor, (batch, target tokens, vocabulary). Ids are padded on the right."""
        return self.decode(target, *self.encode(source))

    def encode(self, source: Tensor) -> tuple[Tensor, Visibility]:
        visibility = Visibility(key_mask=source != self.pad)
        return self.encoder(self.embedding(source), visibility), visibility

    def decode(
        self, target: Tensor, memory: Tensor, memory_visibility: Visibility, cache: KeyValueCache | None = None
    ) -> Tensor:
        x = self.embedding(target, start=cache.length if cache else 0)
        # Padding comes last, so the causal mask already hides it from every real token.
        x = self.decoder(x, Visibility(causal=True), memory, memory_visibility, cache)
        return F.linear(x, (self.output or self.embedding.tokens).weight)


class TranslatorStepper:
    """Decodes a batch of sources one token at a time, with a cache."""

    def __init__(self, model: Translator, source: Tensor) -> None:
        self._model = model
        self._memory, self._visibility = model.encode(source)
        self._cache = KeyValueCache()

    def step(self, tokens: Tensor) -> Tensor:
        return self._model.decode(tokens[:, None], self._memory, self._visibility, self._cache)[:, 0].log_softmax(-1)

    def select(self, rows: Tensor) -> None:
        # The memory itself is not read again: its keys and values are in the cache.
        assert self._visibility.key_mask is not None
        self._visibility = Visibility(key_mask=self._visibility.key_mask[rows])
        self._cache.select(rows)
