"""Continuing prompts."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from triptych.data.files.text import checked_text
from triptych.data.tokenizer import Tokenizer
from triptych.errors import require
from triptych.models.answers import Answers
from triptych.models.predictor import BATCH_SIZE, Card, Predictor, ranked_cells
from triptych.models.subjects import Label, Labels, Subject, Wording, encode_spans, leading_logit, one_hot
from triptych.nn.beam import Hypothesis
from triptych.nn.sampling import SamplingConfig, continue_prompts
from triptych.nn.token_loss import token_losses
from triptych.nn.tokens import Tokens, pad
from triptych.tasks.language_model.config import LanguageModelConfig
from triptych.tasks.language_model.model import (
    UNSCORED,
    LanguageModel,
    LanguageModelDescription,
    LanguageModelStepper,
    inputs_and_targets,
)

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096
_SIMILAR_LENGTHS = 32

_CONTINUATION = 10
_REPEATS, _LONGEST_REPEAT = 8, 25


class WindowRecord(NamedTuple):
    context: int
    """This many of the window's first predictions are not scored, since an earlier window has scored them."""
    losses: np.ndarray
    """This holds the negative log-likelihood of each token after those."""


class LanguagePredictor(Predictor[LanguageModelConfig, LanguageModelDescription, LanguageModel]):
    """Takes prompts."""

    config_type = LanguageModelConfig
    description_type = LanguageModelDescription
    network_type = LanguageModel
    options = tuple(option.name for option in fields(SamplingConfig))
    columns = ("continuation", "score")
    engines: ClassVar[Mapping[str, str]] = {"ctranslate2": "triptych.tasks.language_model.engine.EngineLanguageModel"}
    tokenizer: Tokenizer
    card = Card("text-generation", "A language model", '"Once upon a time"')

    def encode(self, inputs: list[Any], first: int = 1) -> list[list[int]]:
        require(all(item is None or isinstance(item, str) for item in inputs), "Prompts must be strings.")
        template, kept = self.description.template, self.description.room
        texts = [checked_text(item) if item and item.strip() else "" for item in inputs]
        prompts = self.tokenizer.encode([self.tokenizer.shorten(text, tail=kept) for text in texts])
        for number, prompt in enumerate(prompts, first):
            if self.warns and len(prompt) > kept:
                logger.warning(f"Input {number} is longer than the model, which reads its last {kept:,} tokens.")
        return [prompt and [*template.before, *prompt[-kept:], *template.after] for prompt in prompts]

    def generate(
        self, prompts: dict[int, Tokens], config: SamplingConfig, batch_size: int = BATCH_SIZE
    ) -> dict[int, Hypothesis]:
        """Continues each prompt. Its number, with the seed, decides its draws."""

        def run(batch: list[int]) -> Iterator[Hypothesis]:
            # Tokens past a batch's shortest prompt are fed one at a time, so only similar lengths go together.
            for _, group in itertools.groupby(batch, lambda number: len(prompts[number]) // _SIMILAR_LENGTHS):
                numbers = list(group)
                yield from self.continue_batch([prompts[number] for number in numbers], numbers, config)

        found = self.in_batches(list(prompts), batch_size, run, length=lambda number: len(prompts[number]))
        return dict(zip(prompts, found, strict=True))

    def continue_batch(
        self, prompts: Sequence[Tokens], numbers: Sequence[int], config: SamplingConfig
    ) -> Iterable[Hypothesis]:
        data = self.description
        stepper = LanguageModelStepper(self.network, data.max_length, data.generation)
        return continue_prompts(stepper, prompts, numbers, config, data.control.end, self.device, data.generation.stops)

    def record_windows(
        self, windows: Sequence[Tokens], batch_size: int = BATCH_SIZE, context: int = 0
    ) -> list[WindowRecord]:
        """Computes the loss of each window's tokens, except for its first `context` predictions."""
        size = max(1, min(batch_size, _TOKENS_AT_ONCE // self.description.max_length))
        found = self.in_batches(windows, size, lambda batch: self.batch_losses(batch, context))
        return [WindowRecord(context, losses) for losses in found]

    def batch_losses(self, windows: Sequence[Tokens], context: int) -> list[np.ndarray]:
        inputs, targets = (tensor.to(self.device) for tensor in inputs_and_targets(windows))

        def head(features: Tensor, table: Tensor) -> Tensor:
            return token_losses(features[:, context:], table, targets=targets[:, context:], ignored=UNSCORED)

        rows = zip(self.network(inputs, head).cpu().numpy(), windows, strict=True)
        return [losses[: len(window) - 1 - context] for losses, window in rows]

    def predict_chunk(self, inputs: list[Any], first: int, batch_size: int, **sampling: Any) -> list[dict[str, Any]]:
        prompts = dict(enumerate(self.encode(inputs, first), first))
        usual = self.description.generation.sampling
        if sampling.get("temperature") == 0:
            usual = {name: value for name, value in usual.items() if name == "max_new_tokens"}
        config = SamplingConfig(**usual | {name: value for name, value in sampling.items() if value is not None})
        found = self.generate({n: p for n, p in prompts.items() if p}, config, batch_size)
        return [
            {"continuation": self._text_after(prompts[number], found[number].tokens), "score": found[number].score}
            if number in found
            else {"continuation": "", "score": None}
            for number in prompts
        ]

    def _text_after(self, prompt: list[int], tokens: list[int]) -> str:
        """SentencePiece drops a text's first space, so the tokens are decoded behind the prompt's last."""
        last, tokens = self.description.control.shown(prompt)[-1:], self.description.control.shown(tokens)
        lead, both, alone = self.tokenizer.decode([last, last + tokens, tokens])
        return f" {alone}" if both == f"{lead} {alone}" else alone

    def result_cells(self, result: dict[str, Any]) -> list[Any]:
        return ranked_cells([result])

    def result_line(self, given: str, cells: list[Any], options: dict[str, Any]) -> list[Any]:
        return [given + cells[0]]  # A continuation may start in the middle of a word.

    def subject(self, item: Any, bos: bool = False) -> Subject:
        """With `bos`, the prompt follows the token that starts a document, whether or not the model asks for one."""
        data = self.description
        start, closing = data.opening or [data.control.end] * bos, list(data.template.after)
        framed = self.encode([item])[0]
        read = framed[len(data.opening) : len(framed) - len(closing)][len(start) + len(closing) - data.max_length :]
        text = self.tokenizer.shorten(checked_text(item or ""), tail=data.max_length)
        spans, prompt = encode_spans(self.tokenizer, text)[1], start + read + closing
        unknown = [token == self.tokenizer.unknown for token in read]
        labels = Labels.control(*["<s>"] * len(start)) + Labels.from_spans(text, spans[-len(read) :], unknown)
        labels += Labels.control(*["</s>"] * len(closing))
        cut = f"The input is cut: the model reads its last {len(read):,} tokens." * (len(spans) > len(read))

        def continuation() -> str:
            written = self.generate({1: prompt}, SamplingConfig(max_new_tokens=_CONTINUATION))[1].tokens
            following = self.tokenizer.name(written[0] if written else self.description.control.end)
            return f"… [{Label(following.strip(' ')).shown}]{self._text_after(written[:1], written[1:])}"

        subject = Subject((pad([prompt]),), {"decoder": (labels, labels)}, continuation, one_hot(-1, len(labels)))
        wording = Wording("Continuation", "the token in brackets")
        return replace(subject, wording=wording, explained=leading_logit, cut=cut)

    @property
    def answers(self) -> Answers:
        return Answers.of_tokens(self.tokenizer)

    def repeated_tokens(self) -> tuple[Tensor, int] | None:
        """Gives random sequences that repeat once, and their period. No token occurs twice within a half."""
        data, random = self.description, np.random.default_rng(0)
        ordinary = [token for token in self.tokenizer.ordinary if token < data.vocabulary_size]
        period = min(_LONGEST_REPEAT, len(ordinary), (data.max_length - 1) // 2)
        if period < 3:
            return None
        halves = (random.choice(ordinary, period, replace=False).tolist() for _ in range(_REPEATS))
        return pad([[*(data.opening or [data.control.end]), *half, *half] for half in halves]), period
