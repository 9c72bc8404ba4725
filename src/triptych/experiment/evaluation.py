"""Scoring a trained model, with intervals and with what it has to beat. Each report has the shape of results.json."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych.data.readers.base import Example
from triptych.data.readers.text import STARTS
from triptych.data.token_store import encode_texts
from triptych.errors import InputError, require
from triptych.experiment.evaluation_data import EvaluationData
from triptych.preprocessing.packing import pack
from triptych.runs.classifier import Classifier
from triptych.runs.language_predictor import LanguagePredictor
from triptych.runs.translation_predictor import TranslationPredictor
from triptych.scoring import baselines
from triptych.scoring import classification as scoring
from triptych.scoring.bootstrap import RESAMPLES, classification_intervals
from triptych.scoring.decisions import decide, probabilities
from triptych.scoring.language import perplexity_interval, score_losses
from triptych.scoring.scripts import fitting_bleu_tokenizer
from triptych.scoring.translation import score_translations

logger = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE, _MISTAKES, _EXCERPT = 1024, 10, 200


def evaluate_translator(
    predictor: TranslationPredictor, data: EvaluationData, batch_size: int, *, prefix: str | None = None, **search: Any
) -> dict[str, Any]:
    assert predictor.tokenizer is not None
    config = replace(predictor.config.search, **search)
    references: list[str] = []
    translations, losses = [], []
    for chunk in _chunks(data):
        sources = predictor.encode([example.input for example in chunk], len(references) + 1, prefix)
        references += (targets := [example.target for example in chunk])
        translations += [beam[0][0] for beam in predictor.search(sources, config, batch_size)]
        losses += predictor.losses(sources, predictor.tokenizer.encode(targets), batch_size)
    tokenizer = predictor.description.bleu_tokenizer
    scores = score_translations(translations, references, tokenizer, resamples=RESAMPLES)
    loss = score_losses(losses)["loss"]
    return {
        "metrics": _of_test({**scores.metrics, "loss": loss}),
        "intervals": _of_test(scores.intervals),
        "signatures": _of_test(scores.signatures),
        "data": {**data.facts, "examples": len(references)},
    }


def evaluate_language_model(predictor: LanguagePredictor, data: EvaluationData, batch_size: int) -> dict[str, Any]:
    assert predictor.tokenizer is not None
    for_texts, for_starts = itertools.tee(itertools.chain.from_iterable(_chunks(data)))
    tokens = encode_texts(predictor.tokenizer, (example.input for example in for_texts))
    passages = zip(tokens, (example.target == STARTS for example in for_starts), strict=True)
    windows = pack(passages, predictor.description.max_length, predictor.description.control.end)
    losses: list[tuple[float, int]] = []
    while batch := list(itertools.islice(windows, batch_size)):
        losses += predictor.losses(batch, batch_size)
    return {
        "metrics": _of_test(score_losses(losses)),
        "intervals": _of_test({"perplexity": perplexity_interval(losses)}),
        "data": {**data.facts, "examples": len(losses), "tokens": sum(count for _, count in losses)},
    }


def evaluate_classifier(
    predictor: Classifier, data: EvaluationData, batch_size: int, *, linear_baseline: bool = True, **options: Any
) -> dict[str, Any]:
    classes, multilabel = predictor.classes, predictor.classes.multilabel
    is_text = predictor.description.task == "documents"
    predictor.require_head()
    examples: list[Example] = []
    parts = []
    for chunk in _chunks(data):
        inputs = [example.input for example in chunk]
        parts.append(predictor.logits(predictor.encode(inputs) if is_text else inputs, batch_size, **options))
        examples += [example._replace(input=example.input[:_EXCERPT] if is_text else None) for example in chunk]
    logits, targets = torch.cat(parts), classes.targets([example.target for example in examples])
    require(
        multilabel or targets.sum(1).eq(1).all(), "This model gives one label an example, and the data has several."
    )
    predicted = decide(logits, multilabel)
    metrics = scoring.score_logits(logits, targets, multilabel, top_k=predictor.reports_top_k)
    intervals = classification_intervals(logits, predicted, targets)
    # A published model comes without its training data.
    rivals = {"majority": baselines.majority(classes, len(targets))} if classes.examples else {}
    if is_text and linear_baseline and classes.examples:
        rivals |= _linear_baseline(predictor, data)
    report = {
        "metrics": _of_test(metrics),
        "intervals": _of_test({name: intervals[name] for name in metrics if name in intervals}),
        "baselines": {
            name: _of_test(scoring.score_decisions(guess, targets, multilabel)) for name, guess in rivals.items()
        },
        "per_class": [
            {"label": label, **row}
            for label, row in zip(classes.labels, scoring.per_class(predicted, targets), strict=True)
        ],
        "mistakes": _confident_mistakes(predictor, examples, logits, predicted, targets),
        "data": {**data.facts, "examples": len(examples)},
    }
    if not multilabel:
        counts, names = scoring.confusion_matrix(predicted, targets, classes.keys)
        report["confusion_matrix"] = {"labels": names, "counts": counts.tolist()}
    return report


def _linear_baseline(predictor: Classifier, data: EvaluationData) -> dict[str, Tensor]:
    try:
        corpus = data.own.corpus
        rows = corpus.splits["train"]
        logger.info("Fitting the TF-IDF baseline; --no_baseline skips it.")
        decisions = baselines.tfidf_linear(
            corpus.stream("input", rows),
            predictor.classes.targets(list(corpus.stream("target", rows))),
            (example.input for example in data.examples(quietly=True)),
            multilabel=predictor.classes.multilabel,
            spaced=fitting_bleu_tokenizer(corpus.stream("input", rows[:200])) == "13a",
        )
    except ValueError as error:  # The training data is gone, or holds no words.
        logger.warning(f"The TF-IDF baseline is left out: {error}")
        return {}
    return {"tfidf_linear": decisions}


def _confident_mistakes(
    predictor: Classifier, examples: list[Example], logits: Tensor, predicted: Tensor, targets: Tensor
) -> list[dict[str, Any]]:
    classes = predictor.classes
    chances = probabilities(logits / predictor.temperature, classes.multilabel)
    # With several labels, the confidence is that of the surest wrong decision.
    wrong = (chances - targets.float()).abs() * (predicted != targets if classes.multilabel else predicted & ~targets)
    confidence = wrong.amax(1)
    rows = [row for row in confidence.argsort(descending=True, stable=True)[:_MISTAKES].tolist() if confidence[row] > 0]
    return [
        {
            "place": examples[row].place,
            "text": examples[row].input,
            "expected": [classes.labels[i] for i in targets[row].nonzero().flatten()],
            "predicted": [classes.labels[i] for i in predicted[row].nonzero().flatten()],
            "probability": float(confidence[row]),
        }
        for row in rows
    ]


def _chunks(data: EvaluationData) -> Iterator[list[Example]]:
    examples = data.examples()
    chunks = iter(lambda: list(itertools.islice(examples, _EXAMPLES_AT_ONCE)), [])
    if (first := next(chunks, None)) is None:
        raise InputError(f"{data.facts['path']} holds no examples to score.")
    return itertools.chain([first], chunks)


def _of_test(values: dict[str, Any]) -> dict[str, Any]:
    return {f"test/{name}": value for name, value in values.items()}
