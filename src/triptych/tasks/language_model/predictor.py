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
from triptych.nn.continuations import Likelihood, Question, likelihoods
from triptych.nn.sampling import IsDone, SamplingConfig, continue_prompts
from triptych.nn.token_loss import token_losses
from triptych.nn.tokens import Tokens, pad
from triptych.tasks.language_model.model import (
    UNSCORED,
    LanguageModel,
    LanguageModelConfig,
    LanguageModelDescription,
    LanguageModelStepper,
    documents_in,
    extrapolates,
    inputs_and_targets,
)

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096
_SIMILAR_LENGTHS = 32
_LONGEST_CONTEXT = 131_072
"""By default, even a model that could read more stops here."""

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
    modeling = "triptych.tasks.language_model.modeling"
    tokenizer: Tokenizer
    card = Card("text-generation", "A language model", '"Once upon a time"')

    def context(self, chosen: int | None = None) -> int:
        """Returns how many tokens the model reads at once while it writes. `chosen` is a user's max_context."""
        data, core = self.description, self.config.core
        if chosen is None:
            goes_on = extrapolates(self.network, core, data.max_length)
            return max(data.max_length, _LONGEST_CONTEXT if goes_on else 0)
        require(chosen > data.template.added, "max_context leaves no room beside the model's start and end tokens.")
        require(
            chosen <= data.longest or core.positions != "learned",
            f"max_context is {chosen:,}, but this model has learned positions for only {data.longest:,} tokens.",
        )
        return chosen

    def check_options(self, options: dict[str, Any], *, shows_scores: bool = True) -> None:
        self.context(SamplingConfig(max_context=options.get("max_context")).max_context)

    def encode(self, inputs: list[Any], first: int = 1, context: int | None = None) -> list[list[int]]:
        """Keeps the last `context` tokens of each prompt, or by default as many as the model was trained on."""
        require(all(item is None or isinstance(item, str) for item in inputs), "Prompts must be strings.")
        template = self.description.template
        kept = (context or self.description.max_length) - template.added
        texts = [checked_text(item) if item and item.strip() else "" for item in inputs]
        prompts = self.tokenizer.encode([self.tokenizer.shorten(text, tail=kept) for text in texts])
        for number, prompt in enumerate(prompts, first):
            if self.warns and len(prompt) > kept:
                hint = " --max_context sets that." * bool(context and self.config.core.positions != "learned")
                logger.warning(f"Input {number} is too long for the model, which reads its last {kept:,} tokens.{hint}")
        return [prompt and [*template.before, *prompt[-kept:], *template.after] for prompt in prompts]

    def generate(
        self,
        prompts: dict[int, Tokens],
        config: SamplingConfig,
        batch_size: int = BATCH_SIZE,
        is_done: IsDone | None = None,
    ) -> dict[int, Hypothesis]:
        """Continues each prompt. Its number, with the seed, decides its draws."""

        def run(batch: list[int]) -> Iterator[Hypothesis]:
            # Tokens past a batch's shortest prompt are fed one at a time, so only similar lengths go together.
            for _, group in itertools.groupby(batch, lambda number: len(prompts[number]) // _SIMILAR_LENGTHS):
                numbers = list(group)
                yield from self.continue_batch([prompts[number] for number in numbers], numbers, config, is_done)

        found = self.in_batches(list(prompts), batch_size, run, length=lambda number: len(prompts[number]))
        return dict(zip(prompts, found, strict=True))

    def continue_batch(
        self, prompts: Sequence[Tokens], numbers: Sequence[int], config: SamplingConfig, is_done: IsDone | None = None
    ) -> Iterable[Hypothesis]:
        end, rules = self.description.control.end, self.description.generation
        stepper = LanguageModelStepper(self.network, self.context(config.max_context), rules)
        return continue_prompts(stepper, prompts, numbers, config, end, self.device, rules.stops, is_done)

    def score_continuations(
        self, pairs: Sequence[tuple[Tokens, Tokens]], batch_size: int | None = None
    ) -> list[Likelihood]:
        """Scores each continuation behind its context, of which the model reads as much of the end as fits."""
        size, questions, places = self.description.max_length, dict[bytes, Question](), []
        for context, continuation in pairs:
            require(
                len(context) and 0 < len(continuation) <= size,
                f"An answer needs a context, and from 1 to the model's {size:,} tokens. One has {len(continuation):,}.",
            )
            tokens = np.concatenate([context, continuation]).astype(np.int32)[-size - 1 : -1]
            question = questions.setdefault(key := tokens.tobytes(), Question(tokens, []))
            places.append((key, len(question.continuations)))
            question.continuations.append(continuation)

        def run(batch: list[Question]) -> Iterator[list[Likelihood]]:
            rows = max(1, _TOKENS_AT_ONCE // len(batch[0].tokens))  # The first is the longest.
            for start in range(0, len(batch), rows):
                yield from likelihoods(self.network, batch[start : start + rows], self.device)

        found = self.in_batches([*questions.values()], batch_size or BATCH_SIZE, run, lambda own: len(own.tokens))
        by_key = dict(zip(questions, found, strict=True))
        return [by_key[key][number] for key, number in places]

    def record_windows(
        self, windows: Sequence[Tokens], batch_size: int = BATCH_SIZE, context: int = 0, *, apart: bool = False
    ) -> list[WindowRecord]:
        """Computes the loss of each window's tokens, except for its first `context` predictions.

        With `apart`, each document in a window is read alone.
        """
        size = max(1, min(batch_size, _TOKENS_AT_ONCE // self.description.max_length))
        if not apart:
            found = self.in_batches(windows, size, lambda batch: self.batch_losses(batch, context))
            return [WindowRecord(context, losses) for losses in found]
        parts = [documents_in(window, self.description.first_token) for window in windows]
        alone = iter(self.in_batches([*itertools.chain(*parts)], size, lambda batch: self.batch_losses(batch, 0)))
        return [WindowRecord(context, np.concatenate([next(alone) for _ in own])[context:]) for own in parts]

    def batch_losses(self, windows: Sequence[Tokens], context: int) -> list[np.ndarray]:
        inputs, targets = (tensor.to(self.device) for tensor in inputs_and_targets(windows))

        def head(features: Tensor, table: Tensor) -> Tensor:
            return token_losses(features[:, context:], table, targets=targets[:, context:], ignored=UNSCORED)

        rows = zip(self.network(inputs, head).cpu().numpy(), windows, strict=True)
        return [losses[: len(window) - 1 - context] for losses, window in rows]

    def predict_chunk(self, inputs: list[Any], first: int, batch_size: int, **sampling: Any) -> list[dict[str, Any]]:
        prompts = dict(enumerate(self.encode(inputs, first, self.context(sampling.get("max_context"))), first))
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
