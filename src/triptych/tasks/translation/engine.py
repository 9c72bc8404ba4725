"""A translator on CTranslate2."""

from collections.abc import Sequence
from pathlib import Path

from triptych.export import ctranslate2
from triptych.export.ctranslate2 import OnCTranslate2, named
from triptych.nn.beam import Hypothesis, SearchConfig
from triptych.nn.tokens import Tokens
from triptych.storage.model_folder import StoredModel
from triptych.tasks.translation.model import TranslationDescription
from triptych.tasks.translation.predictor import TranslationPredictor

_SENTENCES_FOR_A_WORKER = 16
"""Small batches side by side stay in the processor's cache, and are up to twice as fast as one on all threads."""
_PATIENCE = 1.4
"""The engine stops once it has this many finished translations for each beam. At 1 it loses BLEU."""


class EngineTranslator(OnCTranslate2, TranslationPredictor):
    compared = "translations"
    least_agreement = 0.5  # A single different word already counts as disagreement.

    def __init__(self, model: StoredModel, folder: Path) -> None:
        super().__init__(model, folder)
        self._translator = self.open("Translator", workers=self.batch_size // _SENTENCES_FOR_A_WORKER)

    @classmethod
    def convert(cls, original: TranslationPredictor, folder: Path, *, int8: bool) -> str:
        ctranslate2.require_convertible(original, has_encoder=True)
        core, network, data = original.config.core, original.network, original.description
        spec = ctranslate2.specs().TransformerSpec(
            ctranslate2.encoder_spec(core, network.encoder, network.embedding, data.max_length),
            ctranslate2.decoder_spec(core, network, data.max_length, int8=int8),
        )
        spec.register_source_vocabulary(vocabulary := named(range(data.vocabulary_size)))
        spec.register_target_vocabulary(vocabulary)
        spec.config.decoder_start_token, spec.config.add_source_eos = str(data.control.start), _adds_end(data)
        return ctranslate2.write_spec(spec, original, folder, int8=int8)

    def search_batch(
        self, sources: Sequence[Tokens], limits: list[int], config: SearchConfig
    ) -> list[list[Hypothesis]]:
        # The engine takes one limit for a batch. The rare sentence that runs past its own is searched again.
        beams = self._search(sources, max(limits), config)
        for number, (source, limit) in enumerate(zip(sources, limits, strict=True)):
            if limit < max(limits) and any(len(found.tokens) >= limit for found in beams[number]):
                (beams[number],) = self._search([source], limit, config)
        return beams

    def _search(self, sources: Sequence[Tokens], limit: int, config: SearchConfig) -> list[list[Hypothesis]]:
        rules = self.description.generation
        results = self._translator.translate_batch(
            self._named_sources(sources),
            max_batch_size=_SENTENCES_FOR_A_WORKER,
            beam_size=config.beam_size,
            patience=_PATIENCE,
            num_hypotheses=config.beam_size,
            length_penalty=config.length_penalty,
            no_repeat_ngram_size=config.no_repeat_ngram,
            suppress_sequences=[[name] for name in named(rules.banned)],
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=limit,
            return_scores=True,
        )
        return [
            [
                Hypothesis(score, list(map(int, tokens[: limit - rules.force_end])))
                for score, tokens in zip(result.scores, result.hypotheses, strict=True)
            ]
            for result in results
        ]

    def batch_losses(self, sources: Sequence[Tokens], targets: Sequence[Tokens]) -> list[tuple[float, int]]:
        sides = self._named_sources(sources), list(map(named, targets))
        results = self._translator.score_batch(*sides, max_batch_size=_SENTENCES_FOR_A_WORKER, max_input_length=0)
        return [(-sum(result.log_probs), len(result.log_probs)) for result in results]

    def _named_sources(self, sources: Sequence[Tokens]) -> list[list[str]]:
        data = self.description
        return [named(source if _adds_end(data) else data.template.around(source)) for source in sources]


def _adds_end(data: TranslationDescription) -> bool:
    """Tells whether a source gets only the end token, which the engine then adds itself."""
    return (data.template.before, data.template.after) == ((), (data.control.end,))
