"""A language model on CTranslate2."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triptych.errors import require
from triptych.export import ctranslate2
from triptych.export.ctranslate2 import OnCTranslate2, named
from triptych.models.engines import COMPARED, import_engine
from triptych.nn.beam import Hypothesis
from triptych.nn.generation import NO_RULES
from triptych.nn.sampling import IsDone, SamplingConfig
from triptych.nn.tokens import Tokens
from triptych.storage.model_folder import StoredModel
from triptych.tasks.language_model.predictor import LanguagePredictor, WindowRecord

_COMPARED_PROMPT_TOKENS = 64
_COMPARED_CHARACTERS = 20_000
_SAMPLING_LOCK = threading.Lock()
"""The engine has one seed for the whole process."""
_LOWEST_TEMPERATURE = 1e-10

Drawn = list[tuple[int, float]]
"""A continuation lists its tokens with their log-probabilities."""


class EngineLanguageModel(OnCTranslate2, LanguagePredictor):
    compared = "likeliest next tokens"

    def __init__(self, model: StoredModel, folder: Path) -> None:
        super().__init__(model, folder)
        self._generator = self.open("Generator")

    @classmethod
    def convert(cls, original: LanguagePredictor, folder: Path, *, int8: bool) -> str:
        ctranslate2.require_convertible(original, has_encoder=False)
        data = original.description
        for rule in ("repetition_penalty", "no_repeat_ngram"):
            if (value := getattr(data.generation, rule)) != getattr(NO_RULES, rule):
                ctranslate2.refuse(f"{rule} that counts the prompt, and this model's is", value)
        decoder = ctranslate2.decoder_spec(original.config.core, original.network, data.longest, int8=int8)
        spec = ctranslate2.specs().TransformerDecoderModelSpec(decoder)
        spec.register_vocabulary(named(range(data.vocabulary_size)))
        return ctranslate2.write_spec(spec, original, folder, int8=int8)

    @staticmethod
    def answers_to_compare(model: LanguagePredictor, inputs: Sequence[Any]) -> list[Any]:
        """Predicts the next token at evenly spaced points of the texts, so a few long texts give many comparisons.

        Text would hide differences: every token that holds only part of a character decodes to the same sign.
        """
        opening = model.description.opening
        room = min(_COMPARED_PROMPT_TOKENS, model.description.max_length - len(opening))
        texts = model.tokenizer.encode([text[:_COMPARED_CHARACTERS] for text in inputs if text and text.strip()])
        starts = np.cumsum([0, *map(len, texts)])
        prompts: dict[int, Tokens] = {}
        for place in np.linspace(0, starts[-1] - 1, min(COMPARED, starts[-1]), dtype=int).tolist():
            row = starts.searchsorted(place, side="right") - 1
            prompts[place] = opening + texts[row][: place - starts[row] + 1][-room:]
        return [found.tokens for found in model.generate(prompts, SamplingConfig(max_new_tokens=1)).values()]

    def context(self, chosen: int | None = None) -> int:
        size, longest = self.description.max_length, self.description.longest
        require((chosen or size) <= longest, f"max_context can be at most {longest:,}, the length that was exported.")
        return super().context(chosen or size)

    def continue_batch(
        self, prompts: Sequence[Tokens], numbers: Sequence[int], config: SamplingConfig, is_done: IsDone | None = None
    ) -> Iterable[Hypothesis]:
        """The engine does not ask `is_done`, and writes on."""
        if config.is_greedy:
            return self._continued(prompts, config)
        stream = np.random.default_rng(None if config.seed is None else [config.seed, *numbers])
        with _SAMPLING_LOCK:  # The engine samples a whole batch from one random stream.
            import_engine(self.engine, "ctranslate2").set_random_seed(int(stream.integers(2**31)))
            return list(self._continued(prompts, config))

    def _continued(self, prompts: Sequence[Tokens], config: SamplingConfig) -> Iterator[Hypothesis]:
        longest_prompt = self.context(config.max_context) + 1 - config.max_new_tokens
        # A prompt of one token changes how the engine treats its batch, so it is continued alone, as a long one is.
        plain = {row: prompt for row, prompt in enumerate(prompts) if 1 < len(prompt) <= longest_prompt}
        drawn = dict(zip(plain, self._draw(list(plain.values()), config.max_new_tokens, config), strict=True))
        for row, prompt in enumerate(prompts):
            own = drawn[row] if row in drawn else self._draw_alone(list(prompt), config)
            yield Hypothesis(sum(score for _, score in own) / len(own), [t for t, _ in own if t not in self._ends])

    def _draw_alone(self, context: list[int], config: SamplingConfig) -> Drawn:
        """Continues one prompt. When the context is full, its later half is kept, as the original model does."""
        size, drawn = self.context(config.max_context), Drawn()
        while (left := config.max_new_tokens - len(drawn)) and not (drawn and drawn[-1][0] in self._ends):
            (new,) = self._draw([context], min(left, size + 1 - len(context)), config)
            drawn, context = drawn + new, [*context, *(token for token, _ in new)][-(size // 2) :]
        return drawn

    def _draw(self, prompts: Sequence[Tokens], count: int, config: SamplingConfig) -> list[Drawn]:
        drawn: list[Drawn] = [[] for _ in prompts]
        drawing = {
            "sampling_topk": min(config.top_k or 0, self.description.vocabulary_size),
            "sampling_topp": config.top_p or 1,
            "sampling_temperature": max(config.temperature or 1, _LOWEST_TEMPERATURE),
        }
        self._generator.generate_batch(
            list(map(named, prompts)),
            max_length=count,
            end_token=list(self._ends),
            suppress_sequences=[[name] for name in named(self.description.generation.banned)],
            include_prompt_in_result=False,
            return_scores=True,
            callback=lambda step: drawn[step.batch_id].append((step.token_id, step.log_prob)),
            **({} if config.is_greedy else drawing),
        )
        return drawn

    @property
    def _ends(self) -> set[int]:
        return {self.description.control.end, *self.description.generation.stops}

    def record_windows(self, *arguments: Any, apart: bool = False, **more: Any) -> list[WindowRecord]:
        """The engine knows nothing of documents, so they are parted before it reads them."""
        return super().record_windows(*arguments, apart=apart or self.config.separate_documents, **more)

    def batch_losses(self, windows: Sequence[Tokens], context: int) -> list[np.ndarray]:
        results = self._generator.score_batch(list(map(named, windows)), max_input_length=0)
        return [-np.array(result.log_probs[context:], np.float32) for result in results]
