"""A causal model of a probe, and its answers."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import Stack, Visibility
from triptych.data.description import Description
from triptych.errors import require
from triptych.models.answers import Answers
from triptych.models.predictor import Card, Predictor
from triptych.models.subjects import Label, Labels, Subject, Wording, leading_logit, one_hot
from triptych.nn.config import TextModelConfig
from triptych.nn.embedding import TextEmbedding
from triptych.nn.tokens import Head, pad
from triptych.tasks.probes.problems import NO_ANSWER, Probe, build_probe


@dataclass(frozen=True, kw_only=True)
class ProbeDescription(Description):
    path: str
    length: int
    symbols: int
    swaps: bool = False
    max_length: int
    """The longest held-out example has this many tokens."""

    @cached_property
    def probe(self) -> Probe:
        return build_probe(self.path, self.length, self.symbols, swaps=self.swaps)


class ProbeModel(nn.Module):
    def __init__(self, config: TextModelConfig, data: ProbeDescription) -> None:
        super().__init__()
        self.symbols = data.symbols
        self.embedding = TextEmbedding(config, len(data.probe.vocabulary), data.max_length, deviation=0.02)
        self.decoder = Stack(config.core, decoder=True)

    def forward(self, tokens: Tensor, head: Head = F.linear) -> Tensor:
        """Takes (batch, tokens) ids, and gives (batch, tokens, symbols) logits of the answers, or `head`'s output."""
        features = self.decoder(self.embedding(tokens), Visibility(causal=True))
        return head(features, self.embedding.tokens.weight[: self.symbols])


class ProbePredictor(Predictor[TextModelConfig, ProbeDescription, ProbeModel]):
    """Takes symbols with spaces between them."""

    config_type, description_type, network_type = TextModelConfig, ProbeDescription, ProbeModel
    columns = ("answers",)
    card = Card("other", "A model of a generated probe", '"Symbols, with spaces between them"')

    def encode(self, item: Any) -> np.ndarray:
        require(item is None or isinstance(item, str), "Inputs must be strings.")
        tokens, most = self.description.probe.read(item or ""), self.description.max_length
        require(len(tokens) <= most, f"An input has {len(tokens):,} symbols, and this model takes {most:,}.")
        return tokens

    def logits(self, sequences: list[np.ndarray], batch_size: int) -> list[Tensor]:
        """Gives each one's (tokens, symbols) logits. Nothing is padded, so one length's overflow spoils no other."""

        def run(batch: list[np.ndarray]) -> list[Tensor]:
            alike = (pad(list(group)) for _, group in itertools.groupby(batch, len))
            rows = (row for tokens in alike for row in self.network(tokens.to(self.device)).cpu())
            return [
                row[: len(tokens)] for row, tokens in zip(rows, batch, strict=True)
            ]  # An empty input has no logits.

        return self.in_batches(sequences, batch_size, run)

    def predict_chunk(self, inputs: list[Any], first: int, batch_size: int) -> list[dict[str, Any]]:
        probe, sequences = self.description.probe, list(map(self.encode, inputs))
        return [
            {"answers": probe.spell(logits.argmax(-1).numpy()[probe.answers(tokens) != NO_ANSWER])}
            for tokens, logits in zip(sequences, self.logits(sequences, batch_size), strict=True)
        ]

    @property
    def answers(self) -> Answers:
        return Answers.among(self.description.probe.vocabulary[: self.description.symbols])

    def subject(self, item: Any) -> Subject:
        tokens = self.encode(item)
        require(len(tokens), "The input is empty, so there is no attention to look at.")
        labels = Labels([Label(word, " ") for word in item.split()])
        return Subject(
            (pad([tokens]),),
            {"decoder": (labels, labels)},
            lambda: self([item])[0]["answers"],
            one_hot(-1, len(tokens)),
            wording=Wording("Answers", "the last answer"),
            explained=leading_logit,
        )
