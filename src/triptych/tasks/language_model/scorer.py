"""Scoring a language model, from one record for each window of its text."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from triptych.data.reader import Example, Group
from triptych.data.running_text import Stretch, chunks, encode_stretches, stretches
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError
from triptych.evaluation.scorer import TOKEN_LOSS, Metric, Sample, Scorer, resampled_intervals, unsynchronised
from triptych.models.subjects import Subject
from triptych.nn.sampling import SamplingConfig
from triptych.nn.tokens import Tokens
from triptych.runs.evaluation_data import EvaluationData, with_description
from triptych.tasks.language_model.model import inputs_and_targets, pack
from triptych.tasks.language_model.predictor import LanguagePredictor, WindowRecord
from triptych.tasks.language_model.reader import STARTS

logger = logging.getLogger(__name__)

_LARGEST_EXPONENT, _WINDOWS_AT_ONCE, _CHARACTERS_AT_ONCE = 700, 256, 1 << 20
_PROMPT_TOKENS, _NEW_TOKENS = 6, 16


class LanguageScorer(Scorer[LanguagePredictor, WindowRecord]):
    """Its examples are windows. A window's target is how many of its first predictions are context only."""

    metrics = (Metric("perplexity", higher_is_better=False, decimals=2, per_token=True), TOKEN_LOSS)
    options = ("stride", "separate_documents")
    _bytes = 0
    """This counts the bytes of the text that `prepare` has seen."""

    @property
    def stride(self) -> int:
        return self.chosen.get("stride", self.predictor.description.max_length)

    def prepare(self, examples: Iterable[Example]) -> Iterator[Example]:
        size, end = self.predictor.description.max_length, self.predictor.description.control.end
        if not 1 <= self.stride <= size:
            raise InputError(f"--stride must be from 1 to the window's {size:,} tokens (--data.max_length).")

        group: Group = ""

        def passages() -> Iterator[tuple[list[int], bool]]:
            nonlocal group  # A window counts to the group of the text in which it ends.
            for chunk in chunks(_stretches(examples), _CHARACTERS_AT_ONCE, lambda pair: len(pair[1].text)):
                encoded = encode_stretches(self.predictor.tokenizer.encode, [stretch for _, stretch in chunk])
                for tokens, (own_group, stretch) in zip(encoded, chunk, strict=True):
                    self._bytes += len(stretch.text.encode())
                    group = own_group
                    yield tokens, stretch.starts_document

        for number, window in enumerate(pack(passages(), size, end, self.stride, self.predictor.description.opening)):
            yield Example("", window, size - self.stride if number else 0, group)

    def records(self, examples: list[Example]) -> list[WindowRecord]:
        record = partial(self.predictor.record_windows, apart=self.chosen.get("separate_documents", False))
        groups = itertools.groupby(examples, lambda example: example.target)
        return [
            found
            for context, group in groups
            for found in record([own.input for own in group], self.batch_size, context)
        ]

    def score(self, records: Sequence[WindowRecord]) -> dict[str, float]:
        total, tokens = _sums(records).sum(0).tolist()
        scores = {"perplexity": self._perplexity(records), "loss": total / tokens}
        return scores | ({"bits_per_byte": total / math.log(2) / self._bytes} if self._bytes else {})

    def _perplexity(self, records: Sequence[WindowRecord]) -> float:
        metric = unsynchronised(self.build_metrics()["perplexity"]).set_dtype(torch.float64)
        for start in range(0, len(records), _WINDOWS_AT_ONCE):
            losses = np.concatenate([record.losses for record in records[start : start + _WINDOWS_AT_ONCE]])
            # A record keeps no logits, so two stand in: the right token's, and one for all other tokens together.
            right = -torch.from_numpy(losses).double().clamp(0, _LARGEST_EXPONENT)
            logits = torch.stack([right, torch.log1p(-right.exp())], dim=-1)
            metric.update(logits[None], torch.zeros(1, len(right), dtype=torch.long))
        return float(metric.compute())

    def loss_at(self, length: int, windows: list[Example]) -> float:
        """Cuts the same tokens into longer windows, so that the losses can be compared."""
        predictor = with_description(self.predictor, {"max_length": length})
        data, passages = predictor.description, [(window.input[1:], False) for window in windows]
        longer = list(pack(passages, length, data.control.end, None, data.opening))
        total, tokens = _sums(predictor.record_windows(longer)).sum(0).tolist()
        return total / tokens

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
        inputs = inputs_and_targets([example.input])[0]
        if self.predictor.config.separate_documents:  # A view shows one sequence, so it takes the longest document.
            starts = (inputs[0] == self.predictor.description.first_token).nonzero()[:, 0]
            inputs = max(inputs.tensor_split(starts, dim=1), key=torch.numel)
        return Subject((inputs,), {}, str)

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        subject = self.predictor.subject(f"{sample['input']}{sample['expected']}".strip() or ".")
        return subject, subject.predict()


def _stretches(examples: Iterable[Example]) -> Iterator[tuple[Group, Stretch]]:
    for group, own in itertools.groupby(examples, lambda example: example.group):
        passages = ((example.input, example.target == STARTS) for example in own)
        yield from ((group, stretch) for stretch in stretches(passages))


def _sums(records: Sequence[WindowRecord]) -> np.ndarray:
    """Gives each window's summed loss, and its number of scored tokens."""
    return np.array([(record.losses.sum(dtype=np.float64), len(record.losses)) for record in records])


def _by_position(records: Sequence[WindowRecord]) -> list[dict[str, Any]]:
    """Gives the mean loss at each position of a window. At position n, a token is predicted from the n before it."""
    sums, counts = np.zeros((2, max(context + len(losses) for context, losses in records)))
    for context, losses in records:
        sums[context : context + len(losses)] += losses
        counts[context : context + len(losses)] += 1
    return [{"position": i + 1, "loss": float(sums[i] / counts[i]), "tokens": int(counts[i])} for i in range(len(sums))]


def _prompt_and_rest(window: list[int], separator: int, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Splits a window's first new document, or else the window, into a prompt and the rest, between words if it can."""
    starts_here = separator in window[:-1]
    text = window[window.index(separator) + 1 :] if starts_here else window
    text = text[: text.index(separator, 1)] if separator in text[1:] else text
    spaces = [i for i, piece in enumerate(tokenizer.decode([[token] for token in text])) if piece[:1].isspace()]
    first = spaces[0] if spaces and not starts_here else 0
    least = first + min(_PROMPT_TOKENS, math.ceil((len(text) - first) / 2))
    cut = next((place for place in spaces if place >= least), least)
    return text[first:cut], text[cut : cut + _NEW_TOKENS]
