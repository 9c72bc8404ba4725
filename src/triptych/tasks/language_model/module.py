"""Training a language model, and scoring it from one record for each window of its text."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from triptych.data.corpus import encode_texts
from triptych.data.loader import PlannedData
from triptych.data.reader import Example, Group
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, require
from triptych.inference.scoring import TOKEN_LOSS, Metric, Sample, Scorer, resampled_intervals
from triptych.inspection.subjects import Subject
from triptych.nn.sampling import SamplingConfig
from triptych.nn.tokens import Tokens
from triptych.tasks.language_model.data import STARTS
from triptych.tasks.language_model.model import (
    UNSCORED,
    LanguageModelConfig,
    LanguageModelDescription,
    inputs_and_targets,
    pack,
)
from triptych.tasks.language_model.predictor import LanguagePredictor, WindowRecord
from triptych.tasks.text import TokenModule
from triptych.training.evaluation_data import EvaluationData, with_description
from triptych.training.module import SmoothedConfig
from triptych.training.unused import Rule

logger = logging.getLogger(__name__)

_LARGEST_EXPONENT = 700
_MOST_LONGER = 64

_PROMPT_TOKENS, _NEW_TOKENS = 6, 16


@dataclass(frozen=True, kw_only=True)
class LanguageTaskConfig(SmoothedConfig, LanguageModelConfig):
    """A causal language model and its training."""

    label_smoothing: float = 0.0
    """Share of the target's probability that is spread over all tokens. It raises the perplexity."""
    test_longer: list[int] | None = None
    """Also take the test's loss in windows of so many times data.max_length: [2, 4] adds loss_2x and loss_4x."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = all(2 <= factor <= _MOST_LONGER for factor in self.test_longer or [])
        require(is_valid, f"model.test_longer takes factors from 2 to {_MOST_LONGER}, not {self.test_longer}.")


class LanguageModule(TokenModule[LanguageTaskConfig, LanguageModelDescription]):
    config_type = LanguageTaskConfig
    causal_key = "inputs"
    ignored = UNSCORED
    unused_rules = (
        Rule(
            r"model\.test_longer",
            lambda f: f["model.core.positions"] == "learned",
            "learned positions end at data.max_length",
            refuses=True,
        ),
    )

    @property
    def longer_lengths(self) -> dict[str, int]:
        """By the name of their metric."""
        factors = [] if self.config.core.positions == "learned" else self.config.test_longer or []
        return {f"loss_{factor}x": factor * self.description.max_length for factor in factors}

    @property
    def metrics(self) -> list[Metric]:
        if not self.longer_lengths:
            return super().metrics
        perplexity, loss = super().metrics
        longer = [replace(loss, name=name, length=(n, "tokens")) for name, n in self.longer_lengths.items()]
        loss = replace(loss, length=(self.description.max_length, "tokens"))
        return [perplexity, loss, *(replace(metric, test_only=True) for metric in longer)]

    def end_scoring(self, data: PlannedData | None, *, calibrate: bool) -> None:
        rows = np.sort([row for _, row, *_ in self._records])
        super().end_scoring(data, calibrate=calibrate)
        if calibrate or not (data and len(rows) and self.longer_lengths):
            return
        # The same tokens are cut into longer windows, so that the losses can be compared.
        passages = [(example.input[1:], False) for example in data.members[""].evaluation_examples(rows)]
        for name, length in self.longer_lengths.items():
            predictor = with_description(self.scorers[""].predictor, {"max_length": length})
            windows = list(pack(passages, length, self.description.control.end, None, self.description.opening))
            total, tokens = _sums(predictor.record_windows(windows)).sum(0).tolist()
            self.evaluation.metrics[name] = total / tokens


class LanguageScorer(Scorer[LanguagePredictor, WindowRecord]):
    """Its examples are windows. A window's target is how many of its first predictions are context only."""

    metrics = (Metric("perplexity", higher_is_better=False, decimals=2, per_token=True), TOKEN_LOSS)
    options = ("stride",)
    _bytes = 0
    """Of the text that `prepare` has seen."""

    @property
    def stride(self) -> int:
        return self.chosen.get("stride", self.predictor.description.max_length)

    def prepare(self, examples: Iterable[Example]) -> Iterator[Example]:
        size, end = self.predictor.description.max_length, self.predictor.description.control.end
        if not 1 <= self.stride <= size:
            raise InputError(f"--stride must be from 1 to the window's {size:,} tokens (--data.max_length).")

        group: Group = ""

        def passages() -> Iterator[tuple[list[int], bool]]:
            nonlocal group  # A window counts to the group of the passage in which it ends.
            for_tokens, others = itertools.tee(examples)
            encoded = encode_texts(self.predictor.tokenizer, (example.input for example in for_tokens))
            for tokens, example in zip(encoded, others, strict=True):
                self._bytes += len(example.input.encode())
                group = example.group
                yield tokens, example.target == STARTS

        for number, window in enumerate(pack(passages(), size, end, self.stride, self.predictor.description.opening)):
            yield Example("", window, size - self.stride if number else 0, group)

    def records(self, examples: list[Example]) -> list[WindowRecord]:
        return [
            record
            for context, group in itertools.groupby(examples, lambda example: example.target)
            for record in self.predictor.record_windows([example.input for example in group], self.batch_size, context)
        ]

    def score(self, records: Sequence[WindowRecord]) -> dict[str, float]:
        total, tokens = _sums(records).sum(0).tolist()
        scores = {"perplexity": math.exp(min(total / tokens, _LARGEST_EXPONENT)), "loss": total / tokens}
        return scores | ({"bits_per_byte": total / math.log(2) / self._bytes} if self._bytes else {})

    def report(self, records: Sequence[WindowRecord], data: EvaluationData) -> dict[str, Any]:
        (losses, tokens), size = _sums(records).T, self.predictor.description.max_length
        if (count := int(tokens.sum())) < size:
            logger.warning(f"The text has only {count:,} tokens, so it does not fill a window of {size:,}.")
        found = resampled_intervals(
            len(losses), lambda rows: {"loss": losses[rows].sum() / tokens[rows].sum()}, data.groups
        )
        return {
            "intervals": {"perplexity": np.exp(np.minimum(found["loss"], _LARGEST_EXPONENT)).tolist()},
            "loss_by_position": _by_position(records),
            "data": {"tokens": count, "bytes": self._bytes, "stride": self.stride},
        }

    def resampler(self, records: Sequence[WindowRecord]) -> Callable[[np.ndarray], dict[str, float]]:
        sums = _sums(records)
        tokens_in_a_byte = sums[:, 1].sum() / max(1, self._bytes)

        def measure(rows: np.ndarray) -> dict[str, float]:
            loss = np.divide(*sums[rows].sum(0))
            bits = loss * tokens_in_a_byte / math.log(2)
            return {"perplexity": math.exp(min(loss, _LARGEST_EXPONENT)), "loss": loss, "bits_per_byte": bits}

        return measure

    def samples(self, examples: list[Example], records: list[WindowRecord]) -> list[Sample]:
        tokenizer, end = self.predictor.tokenizer, self.predictor.description.control.end
        parts = [_prompt_and_rest(example.input.tolist(), end, tokenizer) for example in examples]
        prompts: dict[int, Tokens] = dict(enumerate(prompt for prompt, _ in parts))
        found = self.predictor.generate(prompts, SamplingConfig(max_new_tokens=_NEW_TOKENS))
        texts = (tokenizer.decode([prompt, rest, found[i].tokens]) for i, (prompt, rest) in enumerate(parts))
        return [dict(zip(("input", "expected", "predicted"), three, strict=True)) for three in texts]

    def subject(self, example: Example) -> Subject:
        return Subject((inputs_and_targets([example.input])[0],), {}, str)

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        subject = self.predictor.subject(f"{sample['input']}{sample['expected']}".strip() or ".")
        return subject, subject.predict()


def _sums(records: Sequence[WindowRecord]) -> np.ndarray:
    """Each window's summed loss, and its number of scored tokens."""
    return np.array([(record.losses.sum(dtype=np.float64), len(record.losses)) for record in records])


def _by_position(records: Sequence[WindowRecord]) -> list[dict[str, Any]]:
    """The mean loss at each position of a window. At position n, a token is predicted from the n before it."""
    sums, counts = np.zeros((2, max(context + len(losses) for context, losses in records)))
    for context, losses in records:
        sums[context : context + len(losses)] += losses
        counts[context : context + len(losses)] += 1
    return [{"position": i + 1, "loss": float(sums[i] / counts[i]), "tokens": int(counts[i])} for i in range(len(sums))]


def _prompt_and_rest(window: list[int], separator: int, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Of the first document that starts in a window or, if none does, of the window. Cut between words if it can be."""
    starts_here = separator in window[:-1]
    text = window[window.index(separator) + 1 :] if starts_here else window
    text = text[: text.index(separator, 1)] if separator in text[1:] else text
    spaces = [i for i, piece in enumerate(tokenizer.decode([[token] for token in text])) if piece[:1].isspace()]
    first = spaces[0] if spaces and not starts_here else 0
    least = first + min(_PROMPT_TOKENS, math.ceil((len(text) - first) / 2))
    cut = next((place for place in spaces if place >= least), least)
    return text[first:cut], text[cut : cut + _NEW_TOKENS]
