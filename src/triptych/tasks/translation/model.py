"""An encoder and a decoder, and their steps in a search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import KeyValueCache, Stack, Visibility
from triptych.core.parts import linear
from triptych.data.description import WriterDescription
from triptych.nn.embedding import TextEmbedding
from triptych.nn.generation import NO_RULES, Generation
from triptych.nn.tokens import Head, Template, Tokens, pad
from triptych.tasks.translation.config import TranslatorConfig

USUAL_LENGTH_LIMIT = (3.0, 20)


@dataclass(frozen=True, kw_only=True)
class TranslationDescription(WriterDescription):
    source_lang: str | None
    target_lang: str | None
    bleu_tokenizer: str
    prefix: str = ""
    """This is put before every source, as T5's "translate English to German: " is."""
    by_sentence: bool = False
    """Whether it is a published model that has learnt from single sentences."""
    length_limit: tuple[float, int] = USUAL_LENGTH_LIMIT
    """A translation may have this many tokens for each of its source's, and this many more."""
    source_length: int | None = None
    """A published model is meant to read at most this many tokens, if that is fewer than it can write."""

    @property
    def room(self) -> int:
        return min(self.max_length, self.source_length or self.max_length) - self.template.added

    def own_template(self) -> Template:
        return Template(after=(self.control.end,))

    def batch(self, sources: Sequence[Tokens]) -> Tensor:
        return pad(list(map(self.template.around, sources)), self.control)

    @property
    def input_columns(self) -> list[str]:
        return [self.source_lang] if self.source_lang else []

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {
            "own": [self.prefix, self.source_lang, self.target_lang, self.by_sentence, self.length_limit]
        }


class Translator(nn.Module):
    """An encoder and a decoder. One embedding table serves the source and the target."""

    output_bias: Tensor | None

    def __init__(self, config: TranslatorConfig, data: TranslationDescription, encoder: Stack | None = None) -> None:
        super().__init__()
        core = config.core
        self.pad = data.control.pad
        self.embedding = TextEmbedding(config, data.vocabulary_size, data.max_length, deviation=core.width**-0.5)
        self.encoder = encoder or Stack(core)
        self.decoder = Stack(replace(core, layers=config.decoder_layers or core.layers), cross=True)
        self.output = None if config.tie_embeddings else nn.Linear(core.width, data.vocabulary_size, bias=False)
        self.register_buffer("output_bias", torch.zeros(data.vocabulary_size) if config.output_bias else None)

    def forward(self, source: Tensor, target: Tensor, head: Head = F.linear) -> Tensor:
        """Gives (batch, target tokens, vocabulary) logits of each target token's successor, or `head`'s output.

        Ids are padded on the right.
        """
        features, table = self.decode(target, *self.encode(source)), self.output_table
        if self.output_bias is not None:  # A head takes no bias, so it becomes the weight of a constant feature.
            features, table = F.pad(features, (0, 1), value=1), torch.cat([table, self.output_bias[:, None]], dim=1)
        return head(features, table)

    def encode(self, source: Tensor) -> tuple[Tensor, Visibility]:
        visibility = Visibility(key_mask=source != self.pad)
        return self.encoder(self.embedding(source), visibility), visibility

    def decode(
        self, target: Tensor, memory: Tensor, memory_visibility: Visibility, cache: KeyValueCache | None = None
    ) -> Tensor:
        x = self.embedding(target, start=cache.length if cache else 0)
        # Padding comes last, so the causal mask already hides it from every real token.
        return self.decoder(x, Visibility(causal=True), memory, memory_visibility, cache)

    @property
    def output_table(self) -> Tensor:
        return (self.embedding.tokens if self.output is None else self.output).weight


class TranslatorStepper:
    """Decodes a batch of sources one token at a time, with a cache. A beam shares its source's keys and values."""

    def __init__(self, model: Translator, source: Tensor, rules: Generation = NO_RULES) -> None:
        self._model, self._rules = model, rules
        self._memory, self._visibility = model.encode(source)
        self._cache, self._width = KeyValueCache(), 1

    def step(self, tokens: Tensor) -> Tensor:
        features = self._model.decode(tokens[:, None], self._memory, self._visibility, self._cache)
        bias = getattr(self._model, "output_bias", None)  # A network of the user's need not have one.
        return self._rules.log_probabilities(linear(features[:, 0], self._model.output_table, bias))

    def select(self, rows: Tensor) -> None:
        assert self._visibility.key_mask is not None
        has_fewer = len(rows) < len(self._visibility.key_mask)
        if has_fewer:
            # The memory itself is not read again: its keys and values are in the cache.
            sentences = rows[:, 0] // self._width
            self._visibility = Visibility(key_mask=self._visibility.key_mask[sentences])
            self._cache.select_memories(sentences)
        if has_fewer or max(self._width, rows.shape[1]) > 1:
            self._cache.select(rows.flatten())
        self._width = rows.shape[1]
