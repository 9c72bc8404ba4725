import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from triptych.decoding.beam import Hypothesis, SearchConfig, beam_search
from triptych.errors import require
from triptych.models.token_loss import sequence_losses
from triptych.models.translator import Translator, TranslatorConfig, TranslatorStepper
from triptych.preprocessing.text import one_line, with_prefix
from triptych.preprocessing.tokens import Tokens, pad
from triptych.runs.predictor import Predictor

logger = logging.getLogger(__name__)

BATCH_SIZE = 128
"""More than for the other tasks: a step reads one token of each, and sentences leave as they end."""


class TranslationPredictor(Predictor):
    """Takes sentences."""

    config_type = TranslatorConfig
    network_type = Translator
    options = ("n_best", "prefix", *(option.name for option in fields(SearchConfig)))
    answer = "translation"
    batch_size = BATCH_SIZE
    warn_of_unknown = True
    card = ("translation", "A translator", '"A sentence to translate."')

    def encode(self, inputs: list[Any], first: int = 1, prefix: str | None = None) -> list[list[int]]:
        assert self.tokenizer is not None
        require(all(item is None or isinstance(item, str) for item in inputs), "A translator's inputs must be strings.")
        prefix = self.description.prefix if prefix is None else prefix
        sources = self.tokenizer.encode([with_prefix(prefix, one_line(item or "")) for item in inputs])
        for number, source in enumerate(sources, first):
            if len(source) > (kept := len(self._fitted(source))):
                logger.warning(
                    f"Input {number} has {len(source):,} tokens and is cut to the model's {kept}: split it up."
                )
        return sources

    def search(
        self, sources: Sequence[Tokens], config: SearchConfig, batch_size: int = BATCH_SIZE
    ) -> list[list[tuple[str, float]]]:
        """Each source's translations with their scores, best first."""
        assert self.tokenizer is not None
        found = self.hypotheses(sources, config, batch_size)
        if self.warn_of_unknown and any(self.tokenizer.unknown in beam[0].tokens for beam in found):
            self.warn_of_unknown = False
            logger.warning("A translation lacks a character that this model has no token for, as T5 has none for Ä.")
        return [[(one_line(self.tokenizer.decode([h.tokens])[0]), h.score) for h in beam] for beam in found]

    def hypotheses(
        self, sources: Sequence[Tokens], config: SearchConfig, batch_size: int = BATCH_SIZE
    ) -> list[list[Hypothesis]]:
        longest, control = self.description.max_length, self.description.control

        @torch.inference_mode()
        def run(batch: list[Tokens]) -> list[list[Hypothesis]]:
            limits = [min(longest, config.max_length or 3 * len(source) + 20) for source in batch]
            stepper = TranslatorStepper(self.network, pad(batch, control, end=True).to(self.device))
            return beam_search(stepper, limits, config, self.device, control)

        return self._in_batches([self._fitted(source) for source in sources], batch_size, run)

    def losses(
        self, sources: Sequence[Tokens], targets: Sequence[Tokens], batch_size: int = BATCH_SIZE
    ) -> list[tuple[float, int]]:
        """Each target's negative log-likelihood, and the number of tokens that it sums over."""
        control = self.description.control

        def run(batch: list[tuple[Tokens, Tokens]]) -> list[tuple[float, int]]:
            source = pad([self._fitted(source) for source, _ in batch], control, end=True).to(self.device)
            target = pad([self._fitted(target) for _, target in batch], control, start=True, end=True).to(self.device)
            fed, expected = target[:, :-1], target[:, 1:]
            losses = self.network(source, fed, partial(sequence_losses, targets=expected, ignored=control.pad))
            return list(zip(losses.tolist(), (expected != control.pad).sum(1).tolist(), strict=True))

        return self._in_batches(list(zip(sources, targets, strict=True)), batch_size, run)

    def _fitted(self, tokens: Tokens) -> Tokens:
        return tokens[: self.description.max_length - 1]

    def _predict(
        self,
        inputs: list[Any],
        first: int,
        batch_size: int,
        *,
        n_best: int | None = None,
        prefix: str | None = None,
        **search: Any,
    ) -> list[dict[str, Any]]:
        config = replace(self.config.search, **search)
        require(
            n_best is None or 1 <= n_best <= config.beam_size,
            f"n_best must be from 1 to the beam size ({config.beam_size}), not {n_best}.",
        )
        sources = self.encode(inputs, first, prefix)
        beams = iter(self.search([source for source in sources if source], config, batch_size))
        results = []
        for source in sources:
            ranked = [{"translation": text, "score": score} for text, score in next(beams)] if source else []
            best = ranked[0] if ranked else {"translation": "", "score": None}
            results.append(best | ({"n_best": ranked[:n_best]} if n_best else {}))
        return results
