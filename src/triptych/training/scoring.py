"""Validating and testing under a Trainer. Each rank reduces its examples to records, and all score the whole split."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych._support.hardware import full_precision
from triptych.data.loader import Batch, PlannedData
from triptych.evaluation.scorer import LOSS, Evaluation, Scorer, sample_positions
from triptych.models.predictor import Predictor
from triptych.training.added_metrics import build_added_metrics
from triptych.training.ranks import AgreedError, gather_lists


class _Scored(NamedTuple):
    task: str
    row: int
    record: Any
    loader: int


class Scoring:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.temperatures: dict[str, float] = {}
        """Each task's, from the last validation."""
        self.saved_predictors: dict[str, Predictor[Any, Any, Any]] = {}
        """If set, the test scores these and not the module's own weights."""
        self.evaluation = Evaluation({})
        """The outcome of the last validation or test."""
        self.scorers: dict[str, Scorer[Any, Any]] = {}
        self._scored: list[_Scored] = []

    def begin(self, predictors: Mapping[str, Predictor[Any, Any, Any]], *, quick: bool) -> None:
        self.scorers, self._scored = {}, []
        for task, predictor in predictors.items():
            # A NaN is judged once the records are gathered, so that every rank comes to the same end.
            predictor.warns, predictor.allows_nan = False, True
            kind = predictor.spec.scorer_for(predictor.description)
            scorer = self.scorers[task] = kind(predictor, quick=quick)
            chosen = getattr(self.module.members[task].config, "metrics", None)
            scorer.added_metrics = build_added_metrics(chosen, kind, predictor.description)

    def step(self, batch: Batch, split: str, loader: int) -> None:
        if "examples" in batch:
            self.record(batch, loader)
        else:  # A DataLoader of the user's gives batches like those of training, which have only a loss.
            terms = int(self.module.loss_terms(batch))
            loss = self._plain_loss(batch) / terms
            self.module.log(f"{split}/loss", loss, batch_size=terms, sync_dist=True, prog_bar=True)

    def record(self, batch: Batch, loader: int = 0) -> None:
        if batch["scale"]:
            task = batch["task"]
            with torch.no_grad(), full_precision(self.module.device):
                records = self.module.members[task].start.records(self.scorers[task], batch)
            self._scored += [_Scored(task, *pair, loader) for pair in zip(batch["rows"], records, strict=True)]

    def log(self, split: str) -> None:
        """Gathers the records of all ranks, and logs each loader's metrics."""
        module, trainer = self.module, self.module.trainer
        scored, data = gather_lists(trainer, self._scored), getattr(trainer, "datamodule", None)
        if scored and type(module).forward is not module.spec.module_type.forward:
            warnings.warn(
                f"The {split} metrics are those of `network`, and not of this module's own forward.", stacklevel=1
            )
        loaders = sorted({item.loader for item in scored}, reverse=True) or [0]
        is_only = loaders == [0]
        for loader in loaders:  # The first comes last, so that its evaluation and its temperatures are kept.
            self._scored = [item for item in scored if item.loader == loader]
            with full_precision(module.device):
                self.finish(
                    data if is_only and isinstance(data, PlannedData) else None, calibrate=split == "validation"
                )
            for number, (name, value) in enumerate(self.evaluation.named(split).items()):
                module.log(
                    name if is_only else f"{name}/dataloader_idx_{loader}",
                    float(value),
                    prog_bar=not number,
                    logger=module.step_log.reaches_loggers and None,
                    sync_dist=True,
                    add_dataloader_idx=False,
                )
        if split == "test" and any(map(_has_nan_loss, self.evaluation.by_task.values())):
            raise AgreedError(
                "The trained model gives NaN on the test split, so it has no score. Start a new run with a lower "
                "--model.optimizer.lr, or look for an overflow in any code of your own."
            )

    def finish(self, data: PlannedData | None, *, calibrate: bool) -> None:
        """Sets `evaluation` from the records so far. Its samples come from `data`."""
        scored, self._scored, parts = sorted(self._scored, key=lambda item: item.row), [], {}
        for task, scorer in self.scorers.items():
            own = [item for item in scored if item.task == task]
            if not (records := [item.record for item in own]):
                continue
            parts[task], shown = scorer.evaluation(records), sample_positions(len(records))
            if _has_nan_loss(parts[task]):  # Whatever is picked from NaNs is no answer.
                parts[task] = Evaluation(dict.fromkeys(parts[task].metrics, math.nan))
                continue
            if calibrate:
                scorer.predictor.temperature = self.temperatures[task] = scorer.temperature(records)
            if data:
                examples = data.members[task].evaluation_examples(np.array([own[i].row for i in shown]))
                parts[task] = replace(parts[task], samples=scorer.samples(examples, [records[i] for i in shown]))
        rows = [item.row for item in scored]
        self.evaluation = self.module.combine(parts, rows, None if calibrate else data) if parts else Evaluation({})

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
