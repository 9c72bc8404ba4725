"""Scoring a translator with sacrebleu's BLEU and chrF, against the references as they are written."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from triptych.data.reader import Example
from triptych.evaluation.scorer import (
    RESAMPLES,
    TOKEN_LOSS,
    Evaluation,
    Metric,
    Sample,
    Scorer,
    of_test,
    resampled_intervals,
)
from triptych.models.subjects import Subject
from triptych.nn.beam import SearchConfig
from triptych.runs.evaluation_data import EvaluationData
from triptych.tasks.translation.model import TranslationDescription
from triptych.tasks.translation.predictor import TranslationPredictor

_WITH_SEVERAL_REFERENCES = {"BLEUScore", "CHRFScore", "ExtendedEditDistance", "ROUGEScore", "TranslationEditRate"}
"""These torchmetrics classes and their subclasses take a list of references for a sentence. The others take one."""


class TranslationScores(NamedTuple):
    metrics: dict[str, float]
    signatures: dict[str, str]
    intervals: dict[str, list[float]]


def _scoring_in_floats(metric: Any) -> Any:
    """Makes a metric give Python floats, since sacrebleu cannot average resamples that mix those with float32."""
    compute = metric._compute_score_from_stats

    def as_float(stats: Any) -> Any:
        score = compute(stats)
        score.score = float(score.score)
        return score

    metric._compute_score_from_stats = as_float
    return metric


def _streams(references: Sequence[str | Sequence[str]]) -> list[Any]:
    """sacrebleu takes the first reference of every sentence, then the second, with None where one has no more."""
    return list(itertools.zip_longest(*([given] if isinstance(given, str) else given for given in references)))


def _metrics(bleu_tokenizer: str) -> dict[str, Any]:
    # `force` only silences a warning about text that is already tokenised.
    return {"bleu": BLEU(tokenize=bleu_tokenizer, force=True), "chrf": CHRF()}


def score_translations(
    translations: Sequence[str], references: Sequence[str | Sequence[str]], bleu_tokenizer: str, *, resamples: int = 1
) -> TranslationScores:
    """A sentence has one reference or several. With more than one resample, also gives bootstrap 95% intervals."""
    streams, scores = _streams(references), TranslationScores({}, {}, {})
    for name, metric in _metrics(bleu_tokenizer).items():
        score = _scoring_in_floats(metric).corpus_score(translations, streams, n_bootstrap=resamples)
        scores.metrics[name] = score.score
        scores.signatures[name] = str(metric.get_signature())
        if resamples > 1:
            formatted = json.loads(score.format(width=6, signature=scores.signatures[name], is_json=True))
            margin = formatted.get("confidence_var", 0.0)  # sacrebleu leaves it out if every resample scores 0.
            scores.intervals[name] = [max(0.0, score.score - margin), min(100.0, score.score + margin)]
    return scores


class Translated(NamedTuple):
    text: str
    references: list[str]
    loss: float
    """This is the first reference's loss, summed over its tokens."""
    tokens: int


class TranslationScorer(Scorer[TranslationPredictor, Translated]):
    metrics = (*(Metric(name, higher_is_better=True, decimals=2, scale=100) for name in ("bleu", "chrf")), TOKEN_LOSS)
    options = ("prefix", *(option.name for option in fields(SearchConfig)))
    takes_added_metrics = True
    _scored = 0

    def records(self, examples: list[Example]) -> list[Translated]:
        predictor, search = self.predictor, {name: value for name, value in self.chosen.items() if name != "prefix"}
        # Greedy search ranks checkpoints well enough.
        config = replace(predictor.config.search, **({"beam_size": 1} if self.quick else search))
        sources = predictor.encode([example.input for example in examples], self._scored + 1, self.chosen.get("prefix"))
        targets = predictor.tokenizer.for_targets.encode([example.target for example in examples])
        beams = predictor.search(sources, config, self.batch_size)
        losses = predictor.losses(sources, targets, self.batch_size)
        self._scored += len(examples)
        return [
            Translated(beam[0][0], example.references, *loss)
            for beam, example, loss in zip(beams, examples, losses, strict=True)
        ]

    def score(self, records: Sequence[Translated]) -> dict[str, float]:
        return self.evaluation(records).metrics

    def evaluation(self, records: Sequence[Translated]) -> Evaluation:
        scores = self._sacrebleu(records)
        loss = sum(record.loss for record in records) / sum(record.tokens for record in records)
        texts, references = [record.text for record in records], [record.references for record in records]
        added = {name: self.compute_metric(metric, texts, references) for name, metric in self.added_metrics.items()}
        return Evaluation(scores.metrics | {"loss": loss} | added, signatures=scores.signatures)

    @classmethod
    def trial_outputs(cls, description: TranslationDescription) -> tuple[list[str], list[list[str]]]:
        return ["a small dog runs", "it rains"], [["a little dog runs"], ["it is raining"]]

    @classmethod
    def compute_metric(cls, metric: Any, predictions: list[str], targets: list[list[str]]) -> float:
        takes_several = any(kind.__name__ in _WITH_SEVERAL_REFERENCES for kind in type(metric).__mro__)
        return super().compute_metric(metric, predictions, targets if takes_several else [own[0] for own in targets])

    def report(self, records: Sequence[Translated], data: EvaluationData) -> dict[str, Any]:
        if data.groups is not None:  # sacrebleu resamples single sentences.
            intervals = resampled_intervals(len(records), self.resampler(records), data.groups)
            return {"intervals": {name: intervals[name] for name in ("bleu", "chrf")}}
        scores = self._sacrebleu(records, RESAMPLES)
        return {"intervals": scores.intervals, "signatures": of_test(scores.signatures)}

    def resampler(self, records: Sequence[Translated]) -> Callable[[np.ndarray], dict[str, float]]:
        texts, streams = [record.text for record in records], _streams([record.references for record in records])
        metrics = _metrics(self.predictor.description.bleu_tokenizer)
        # Scoring the texts again for each resample would take minutes, and sacrebleu has no public way around that.
        counts = {name: np.array(metric._extract_corpus_statistics(texts, streams)) for name, metric in metrics.items()}
        sums = np.array([(record.loss, record.tokens) for record in records])

        def measure(rows: np.ndarray) -> dict[str, float]:
            totals = {name: counts[name][rows].sum(0).tolist() for name in metrics}
            scores = {name: metric._compute_score_from_stats(totals[name]).score for name, metric in metrics.items()}
            return scores | {"loss": np.divide(*sums[rows].sum(0))}

        return measure

    def samples(self, examples: list[Example], records: list[Translated]) -> list[Sample]:
        pairs = zip(examples, records, strict=True)
        return [{"input": given.input, "expected": given.target, "predicted": found.text} for given, found in pairs]

    def subject(self, example: Example) -> Subject:
        return self.predictor.subject(example.input, example.target)

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        """Follows the reference translation, so that the pictures have the same rows from step to step."""
        return self.predictor.subject(sample["input"], sample["expected"]), sample["predicted"]

    def _sacrebleu(self, records: Sequence[Translated], resamples: int = 1) -> TranslationScores:
        texts, references = [record.text for record in records], [record.references for record in records]
        return score_translations(texts, references, self.predictor.description.bleu_tokenizer, resamples=resamples)
