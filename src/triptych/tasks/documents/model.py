"""A document classifier: token vectors, an encoder, pooling and a head."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import Stack, Visibility
from triptych.core.parts import build_norm
from triptych.data.description import TextDescription
from triptych.nn.config import TextModelConfig
from triptych.nn.embedding import TextEmbedding
from triptych.nn.tokens import Tokens, pad
from triptych.tasks.classification.classes import ClassifierDescription
from triptych.tasks.documents.config import DocumentClassifierConfig, LongDocuments

_ROW_WIDTH = 8
"""The table of bigrams is narrow, since the optimiser passes over all of it at every step."""
_HASH_PRIME = 1_000_003
"""Stored models depend on this value, so it must never change."""
SEGMENT = "embedding_segment"
_HEAD_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}
VECTOR_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


@dataclass(frozen=True)
class VectorStep:
    """One thing that a sentence-transformers model does to a text's vector after pooling."""

    kind: Literal["dense", "layer_norm", "normalise", "truncate"]
    inputs: int = 0
    outputs: int = 0
    activation: str = "Identity"


class VectorLayer(nn.Module):
    def __init__(self, step: VectorStep) -> None:
        super().__init__()
        self.step, self.activation = step, VECTOR_ACTIVATIONS[step.activation]()
        if step.kind in ("dense", "layer_norm"):
            self.layer = nn.Linear(step.inputs, step.outputs) if step.kind == "dense" else nn.LayerNorm(step.inputs)

    def forward(self, vectors: Tensor) -> Tensor:
        if self.step.kind == "normalise":
            return F.normalize(vectors, dim=-1)
        if self.step.kind == "truncate":
            return vectors[:, : self.step.outputs]
        return self.activation(self.layer(vectors))


@dataclass(frozen=True, kw_only=True)
class DocumentDescription(TextDescription, ClassifierDescription):
    long_documents: LongDocuments
    text_columns: list[str]
    pair_column: str | None = None
    """It is set if each input is a pair of texts."""
    vector_steps: tuple[VectorStep, ...] = ()
    """These steps make a published model's embeddings. In fine-tuning, the head takes their place."""

    @property
    def input_columns(self) -> list[str]:
        return [*self.text_columns, *filter(None, [self.pair_column])]

    def inherited_options(self, options: Any) -> dict[str, Any]:
        way = self.long_documents if options.long_documents == "truncate" else options.long_documents
        return super().inherited_options(options) | {"long_documents": way}

    @property
    def may_read_pairs(self) -> bool:
        """A published model does not say whether it was trained on pairs, so it may be given them."""
        return bool(self.pair_column) or (self.control.frame_documents and not self.classes.examples)

    def batch(self, documents: Sequence[Tokens]) -> Tensor:
        return pad(list(map(self.template.around, documents)), self.control)


class BigramEmbedding(TextEmbedding):
    """Adds to each token the vector of the pair that it ends, from a hashed table (Joulin et al., 2017).

    It takes whole sequences only.
    """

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


class DocumentClassifier(nn.Module):
    def __init__(
        self, config: DocumentClassifierConfig, data: DocumentDescription, encoder: Stack | None = None
    ) -> None:
        super().__init__()
        core = config.core
        self.control, self.template, self.has_cls = data.control, data.template, config.pooling == "cls"
        self.adds_cls = self.has_cls and not data.control.frame_documents
        self._global_tokens = int(self.has_cls and config.global_cls)
        sizes, buckets = (data.vocabulary_size, data.longest + self.adds_cls), config.bigram_buckets
        deviation = 0.01  # A word that training hardly meets should add little noise.
        self.embedding = (
            BigramEmbedding(config, *sizes, deviation, buckets) if buckets else TextEmbedding(config, *sizes, deviation)
        )
        # LayerNorm scales a rare word's small embedding up to the size of a common one, unless both share a vector.
        offset = config.embedding_offset
        self.embedding_offset = nn.Parameter(offset * torch.randn(core.width)) if offset else None
        has_segments = bool(data.pair_column) if config.segments is None else config.segments
        self.embedding_segment = nn.Parameter(torch.zeros(core.width)) if has_segments else None
        self.encoder = encoder or Stack(core)
        if data.vector_steps:
            self.pool = nn.Sequential(*map(VectorLayer, data.vector_steps))
        self.head = nn.Sequential(
            OrderedDict(
                norm=nn.LayerNorm(core.width) if config.head_norm is True else nn.Identity(),
                hidden=nn.Linear(core.width, core.width),
                activation=_HEAD_ACTIVATIONS[config.head_activation](),
                **({"last_norm": build_norm(core)} if config.head_norm == "last" else {}),
                dropout=nn.Dropout(core.dropout),
                output=nn.Linear(core.width, len(data.classes)) if data.classes else nn.Identity(),
            )
        )

    def forward(self, tokens: Tensor, noise: Tensor | None = None) -> Tensor:
        """Takes padded (batch, tokens) ids, and gives (batch, classes) logits."""
        return self.head(self.features(tokens, noise))

    def features(self, tokens: Tensor, noise: Tensor | None = None) -> Tensor:
        """Takes padded (batch, tokens) ids, and gives (batch, width) features.

        `noise` is added to the embeddings, CLS included. It is scaled by the norm of all the document's embeddings.
        """
        if self.adds_cls:
            tokens = F.pad(tokens, (1, 0), value=self.control.start)
        real = tokens != self.control.pad
        if self.embedding_segment is None:
            x = self.embedding(tokens)
        else:
            x = self.embedding(tokens, added=self._in_second_segment(tokens)[..., None] * self.embedding_segment)
        if noise is not None:
            x = x + noise * (x.detach() * real[..., None]).norm(dim=(1, 2), keepdim=True)
        if self.embedding_offset is not None:
            x = x + self.embedding_offset
        visibility = Visibility(key_mask=real, global_tokens=self._global_tokens)
        x = self.encoder(x, visibility, keep_first_tokens=1 if self.has_cls else None)
        if self.has_cls:
            return x[:, 0]
        if self.template.unpooled:
            real = real & (real.long().cumsum(1) > self.template.unpooled)
        return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)

    def _in_second_segment(self, tokens: Tensor) -> Tensor:
        """Marks the tokens of each pair's second text. A row is a pair if more than closing tokens follow its first."""
        template, real = self.template, (tokens != self.control.pad).long()
        if template.second_segment is None:
            return torch.zeros_like(tokens, dtype=torch.bool)
        is_end = (tokens == self.control.end) & (real.cumsum(1) > len(template.before))
        past_first = real * (is_end.long().cumsum(1) > 0).long()
        is_pair = past_first.sum(1, keepdim=True) > len(template.after)
        return is_pair & (past_first.cumsum(1) > template.second_segment)
