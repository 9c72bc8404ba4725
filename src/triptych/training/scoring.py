"""Validating and testing under a Trainer. Each rank reduces its examples to records, and all score the whole split."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor

from triptych._support.hardware import full_precision
from triptych.data.loader import Batch
from triptych.errors import listing, require
from triptych.evaluation.scorer import LOSS, Evaluation, sample_positions
from triptych.models.predictor import Predictor
from triptych.training.added_metrics import build_added_metrics, metrics_of_subclass
from triptych.training.ranks import AgreedError, gather_lists


class _Scored(NamedTuple):
    row: int
    record: Any
    loader: int


class Scoring:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.temperature = 1.0
        """The last validation has fitted it."""
        self.saved: Predictor[Any, Any, Any] | None = None
        """If it is set, this is scored in place of the module's own weights."""
        self.evaluation = Evaluation({})
        """The outcome of the last validation or test."""
        self.scorer: Any = None
        self._scored: list[_Scored] = []
        self._of_subclass: dict[str, Any] = {}

    def begin(self, *, quick: bool, copied: bool = False) -> None:
        self.use(self.saved or self.module.as_predictor(self.module.evaluated_network(copied=copied)), quick=quick)

    def use(self, predictor: Predictor[Any, Any, Any], *, quick: bool) -> None:
        # A NaN is judged once the records are gathered, so that every rank comes to the same end.
        predictor.warns, predictor.allows_nan = False, True
        kind, chosen = predictor.spec.scorer_for(predictor.description), getattr(self.module.config, "metrics", None)
        self.scorer, self._scored = kind(predictor, quick=quick), []
        self.scorer.added_metrics = build_added_metrics(chosen, kind, predictor.description)
        self._of_subclass = metrics_of_subclass(self.module, predictor.description)
        if kind.takes_added_metrics:  # These get the model's whole outputs, where the task's own get only its answers.
            self.scorer.added_metrics |= self._of_subclass
        elif self._of_subclass:
            self.scorer.module = self.module

    def step(self, batch: Batch, split: str, loader: int) -> None:
        if "examples" in batch:
            self.record(batch, loader)
        else:  # A DataLoader of the user's gives batches like those of training, which have only a loss.
            terms = int(self.module.loss_terms(batch))
            loss = self._plain_loss(batch) / terms
            self.module.log(f"{split}/loss", loss, batch_size=terms, sync_dist=True, prog_bar=True)

    def record(self, batch: Batch, loader: int = 0) -> None:
        if batch["scale"]:
            with torch.no_grad(), full_precision(self.scorer.predictor.device):
                records = self.module.start.records(self.scorer, batch)
            self._scored += [_Scored(*pair, loader) for pair in zip(batch["rows"], records, strict=True)]

    def gather(self, trainer: Trainer) -> set[int]:
        """Gives every rank the records of all, and returns the numbers of the loaders that they came from."""
        self._scored = gather_lists(trainer, self._scored)
        return {item.loader for item in self._scored}

    def log(self, split: str) -> None:
        """Gathers the records of all ranks, and logs each loader's metrics."""
        module = self.module
        loaders = sorted(self.gather(module.trainer), reverse=True)
        if loaders and type(module).forward is not module.spec.module_type.forward:
            warnings.warn(
                f"The {split} metrics are those of `network`, and not of this module's own forward.", stacklevel=1
            )
        is_only = not any(loaders)
        for loader in loaders or [0]:  # The first comes last, so that its evaluation and its temperature are kept.
            with full_precision(module.device):
                self.finish(split, module.planned_data if is_only else None, loader)
            for number, (name, value) in enumerate(self.evaluation.named(split).items()):
                module.log(
                    name if is_only else f"{name}/dataloader_idx_{loader}",
                    float(value),
                    prog_bar=not number,
                    logger=module.step_log.reaches_loggers and None,
                    sync_dist=True,
                    add_dataloader_idx=False,
                )
        if split == "test" and _has_nan_loss(self.evaluation):
            raise AgreedError(
                "The trained model gives NaN on the test split, so it has no score. Start a new run with a lower "
                "--model.optimizer.lr, or look for an overflow in any code of your own."
            )

    def finish(self, split: str, data: Any = None, loader: int = 0) -> None:
        """Sets `evaluation` from a loader's records. Its samples come from `data`. A validation also calibrates."""
        scored = sorted((item for item in self._scored if item.loader == loader), key=lambda item: item.row)
        self._scored = [item for item in self._scored if item.loader != loader]
        rows, records = [item.row for item in scored], [item.record for item in scored]
        self.evaluation = self.scorer.evaluation(records) if records else Evaluation({})
        ignored = sorted(self._of_subclass.keys() - self.evaluation.metrics.keys()) if records else []
        require(not ignored, f"build_metrics: this task cannot compute {listing(ignored)}. Log it in validation_step.")
        if _has_nan_loss(self.evaluation):  # Whatever is picked from NaNs is no answer.
            self.evaluation = Evaluation(dict.fromkeys(self.evaluation.metrics, math.nan))
            return
        if records and split == "validation":
            self.scorer.predictor.temperature = self.temperature = self.fit_temperature(records, rows, data)
        if records and data:
            shown = sample_positions(len(records))
            examples = data.evaluation_examples(np.array([rows[i] for i in shown]))
            samples = self.scorer.samples(examples, [records[i] for i in shown])
            further = self.module.further_test_scores(data, rows) if split == "test" else {}
            self.evaluation = replace(self.evaluation, metrics=self.evaluation.metrics | further, samples=samples)

    def fit_temperature(self, records: list[Any], rows: list[int], data: Any) -> float:
        return self.scorer.temperature(records)

    def _plain_loss(self, batch: Batch) -> Tensor:
        """Gives the loss as the scorer would: without what only training wants, and on the averaged weights."""
        module, config, network = self.module, self.module.config, self.module.network
        module.config = replace(config, **module.plain_settings)
        module.network = network if module.average is None else module.average
        try:
            return module.summed_loss(batch)
        finally:
            module.config, module.network = config, network


def _has_nan_loss(evaluation: Evaluation) -> bool:
    """The loss is that at the trained length. A score at a longer one may be NaN alone, and a study leaves it out."""
    return math.isnan(evaluation.metrics.get(LOSS.name, 0))
