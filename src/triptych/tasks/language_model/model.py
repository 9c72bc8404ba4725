"""A causal language model, and the windows of tokens that it reads."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import CoreConfig, KeyValueCache, Mixer, Recurrence, Stack, Visibility
from triptych.core.documents import Documents
from triptych.core.parts import linear
from triptych.data.description import WriterDescription
from triptych.nn.config import TextModelConfig
from triptych.nn.embedding import TextEmbedding
from triptych.nn.generation import NO_RULES, Generation
from triptych.nn.tokens import ControlTokens, Head, Template, Tokens, pad

UNSCORED = -100
_PROMPT_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig(TextModelConfig):
    tie_embeddings: bool = True
    """Use the embedding table as the output layer too."""
    separate_documents: bool = False
    """In training and scoring, read each of the documents in a window as if it were alone."""


@dataclass(frozen=True, kw_only=True)
class LanguageModelDescription(WriterDescription):
    text_columns: list[str]

    @property
    def opening(self) -> list[int]:
        """Gives the tokens that open every document and prompt: the start token, if the model was trained with it."""
        return list(self.template.before)

    @property
    def first_token(self) -> int:
        """Gives the token that the model reads before a document's text."""
        return (self.opening or [self.control.end])[0]

    def own_template(self) -> Template:
        return Template(before=(self.control.start,) * self.control.frame_documents)

    def inherited_options(self, options: Any) -> dict[str, Any]:
        return super().inherited_options(options) | {"tokenizer": None}

    @property
    def input_columns(self) -> list[str]:
        return self.text_columns


class LanguageModel(nn.Module):
    """A decoder alone (Radford et al., 2019)."""

    def __init__(
        self, config: LanguageModelConfig, data: LanguageModelDescription, decoder: Stack | None = None
    ) -> None:
        super().__init__()
        core = config.core
        self.embedding = TextEmbedding(config, data.vocabulary_size, data.longest, deviation=0.02)
        self.decoder = decoder or Stack(core, decoder=True)
        self.output = None if config.tie_embeddings else nn.Linear(core.width, data.vocabulary_size, bias=False)
        self.boundary = data.first_token if config.separate_documents else None
        """This token starts a document, which sees nothing of those before it."""

    def forward(self, tokens: Tensor, head: Head = F.linear) -> Tensor:
        """Takes (batch, tokens) ids, and gives (batch, tokens, vocabulary) next-token logits, or `head`'s output."""
        return head(self.features(tokens), self.output_table)

    def features(self, tokens: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        if self.boundary is not None and cache is None:
            documents = Documents(tokens == self.boundary)
            return self.decoder(documents.apply(self.embedding, tokens), Visibility(causal=True, documents=documents))
        x = self.embedding(tokens, start=cache.length if cache else 0)
        return self.decoder(x, Visibility(causal=True), cache=cache)

    @property
    def output_table(self) -> Tensor:
        return (self.embedding.tokens if self.output is None else self.output).weight


def extrapolates(network: nn.Module, core: CoreConfig, trained: int) -> bool:
    """Tells whether a model's positions suit more tokens than the `trained` length.

    Attention that meets rotations or sinusoids which it was never trained on soon writes nonsense. A recurrence does
    not look back by position, and a window hides the new distances.
    """

    def suits(mixer: Mixer) -> bool:
        has_window = core.positions == "rotary" and (getattr(mixer, "window", None) or trained) < trained
        return has_window or mixer.is_recurrent or any(isinstance(part, Recurrence) for part in mixer.modules())

    if core.positions in ("rotary", "sinusoidal"):
        return all(suits(part) for part in network.modules() if isinstance(part, Mixer))
    return core.positions != "learned"


class LanguageModelStepper:
    """Continues a batch of texts with a cache. Once `context` tokens are used up, it goes on from the later half."""

    def __init__(self, model: LanguageModel, context: int, rules: Generation = NO_RULES) -> None:
        self._model, self._context, self._rules = model, context, rules
        self._cache, self._forgotten = KeyValueCache(), 0

    def step(self, history: Tensor) -> Tensor:
        if history.shape[1] - self._forgotten > self._context:
            self._cache, self._forgotten = KeyValueCache(), history.shape[1] - self._context // 2
        for unseen in history[:, self._forgotten + self._cache.length :].split(_PROMPT_TOKENS_AT_ONCE, dim=1):
            last = self._model.features(unseen, self._cache)[:, -1]
        return self._rules.log_probabilities(linear(last, self._model.output_table), history)

    def select(self, rows: Tensor) -> None:
        self._cache.select(rows)


def pack(
    passages: Iterable[tuple[Tokens, bool]], size: int, separator: int, stride: int | None = None, opening: Tokens = ()
) -> Iterator[np.ndarray]:
    """Joins passages, each with whether it starts a document, and cuts them into windows that predict `size` tokens.

    A window also holds the token before those, so every token is predicted once. Only the last may be shorter.
    With a `stride` below `size`, each window after the first repeats `size - stride` predictions of the one before.
    An `opening` follows each separator, and takes the place of the first.
    """
    stride, repeated = stride or size, 0
    held = array("i")
    for tokens, starts_document in passages:
        held.extend([separator, *opening] * starts_document if held else list(opening) or [separator])
        held.frombytes(np.asarray(tokens, np.intc).tobytes())
        if starts := range(0, len(held) - size, stride):
            yield from (np.array(held[start : start + size + 1], dtype=np.int32) for start in starts)
            del held[: len(starts) * stride]
            repeated = size - stride
    if len(held) > 1 + repeated:
        yield np.array(held, dtype=np.int32)


def documents_in(window: Tokens, first_token: int) -> list[Tokens]:
    """Cuts a window into one for each document, which together predict the same tokens."""
    starts = [place for place in range(len(window) - 1) if not place or window[place] == first_token]
    return [window[start : end + 1] for start, end in itertools.pairwise([*starts, len(window) - 1])]


def inputs_and_targets(windows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    """Gives (batch, tokens) inputs and targets. Padding comes last, behind the causal mask, and is UNSCORED."""
    return pad([window[:-1] for window in windows]), pad([window[1:] for window in windows], ControlTokens(UNSCORED))
