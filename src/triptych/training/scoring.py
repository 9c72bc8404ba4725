"""How every task validates, tests and predicts under a Trainer: through its predictor and its scorer."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from triptych.data.loader import Batch, PlannedData
from triptych.errors import require
from triptych.hardware import full_precision
from triptych.inference.predictor import Predictor
from triptych.inference.scoring import LOSS, Evaluation, Metric, Scorer, sample_positions
from triptych.registry import TaskSpec
from triptych.training.ranks import AgreedError, gather_lists
from triptych.training.step import TrainingStep


class EvaluationSteps(TrainingStep):
    plain_settings: ClassVar[Mapping[str, Any]] = {}
    """The settings under which `summed_loss` is the loss that is reported."""
    spec: TaskSpec
    description: Any
    members: Mapping[str, "EvaluationSteps"]

    def __init__(self) -> None:
        super().__init__()
        self.temperatures: dict[str, float] = {}
        """By task, from the last validation."""
        self.saved_predictors: dict[str, Predictor[Any, Any, Any]] = {}
        """If set, the test scores these and not the module's own weights."""
        self.evaluation = Evaluation({})
        """Of the last validation or test."""
        self.scorers: dict[str, Scorer[Any, Any]] = {}
        self._records: list[tuple[str, int, Any, int]] = []
        """The task, row, record and loader of each example so far."""

    def predictors(self) -> dict[str, Predictor[Any, Any, Any]]:
        """By task, over the weights to evaluate."""
        raise NotImplementedError

    @property
    def metrics(self) -> list[Metric]:
        """The first picks the best checkpoint by default."""
        return list(self.spec.scorer_for(self.description).metrics_for(self.description))

    @property
    def main_metrics(self) -> list[str]:
        """Where several tasks train together, the first of each."""
        return [f"{task}/{member.metrics[0].name}" for task, member in self.members.items() if task]

    def combine(self, parts: dict[str, Evaluation]) -> Evaluation:
        return parts[""]

    def begin_scoring(self, predictors: Mapping[str, Predictor[Any, Any, Any]], *, quick: bool) -> None:
        for predictor in predictors.values():
            # A NaN is judged once the records are gathered, so that every rank comes to the same end.
            predictor.warns, predictor.allows_nan = False, True
        self.scorers = {
            task: own.spec.scorer_for(own.description)(own, quick=quick) for task, own in predictors.items()
        }
        self._records = []

    def record(self, batch: Batch, loader: int = 0) -> None:
        if batch["scale"]:
            with torch.no_grad(), full_precision(self.device):
                records = self.records_of(batch)
            self._records += [(batch["task"], *pair, loader) for pair in zip(batch["rows"], records, strict=True)]

    def records_of(self, batch: Batch) -> list[Any]:
        return self.scorers[batch["task"]].records(batch["examples"])

    def end_scoring(self, data: PlannedData | None, *, calibrate: bool) -> None:
        """Sets `evaluation` from the records so far. Its samples come from `data`."""
        gathered, self._records, parts = sorted(self._records, key=lambda item: item[1]), [], {}
        for task, scorer in self.scorers.items():
            rows, records = ([item[place] for item in gathered if item[0] == task] for place in (1, 2))
            if not records:
                continue
            parts[task], shown = scorer.evaluation(records), sample_positions(len(rows))
            if _has_nan_loss(parts[task]):  # Whatever is picked from NaNs is no answer.
                parts[task] = Evaluation(dict.fromkeys(parts[task].metrics, math.nan))
                continue
            if calibrate:
                scorer.predictor.temperature = self.temperatures[task] = scorer.temperature(records)
            if data:
                examples = data.members[task].evaluation_examples(np.array(rows)[shown])
                parts[task] = replace(parts[task], samples=scorer.samples(examples, [records[i] for i in shown]))
        self.evaluation = self.combine(parts) if parts else Evaluation({})

    def on_validation_epoch_start(self) -> None:
        self.begin_scoring(self.predictors(), quick=True)

    def validation_step(self, batch: Batch | Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluation_step(self.as_batch(batch), "validation", dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("validation")

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.scorers = {}  # They may hold a gathered copy of the weights.

    def on_test_epoch_start(self) -> None:
        self.begin_scoring(self.saved_predictors or self.predictors(), quick=False)

    def test_step(self, batch: Batch | Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluation_step(self.as_batch(batch), "test", dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")
        if any(map(_has_nan_loss, self.evaluation.by_task.values())):
            raise AgreedError(
                "The trained model gives NaN on the test split, so it has no score. Start a new run with a lower "
                "--model.optimizer.lr, or look for an overflow in any code of your own."
            )

    def on_predict_epoch_start(self) -> None:
        self._predictors = self.predictors()

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A list of raw inputs gives the results of `triptych predict`, and tensors give the network's output."""
        batch = [batch] if isinstance(batch, Tensor) else batch
        is_scored = isinstance(batch, dict) and "examples" in batch
        require(
            not is_scored, "This loader is for scoring: give Trainer.predict the DataModule, raw inputs or tensors."
        )
        if isinstance(batch, dict) or isinstance(batch[0], Tensor):
            inputs = [batch[key] for key in self.batch_keys[:-1]] if isinstance(batch, dict) else batch
            return self(*inputs[: len(self.batch_keys) - 1])
        require("" in self._predictors, "To predict with one of several tasks, use `module.predictor(TASK)`.")
        return self._predictors[""](batch)

    def _evaluation_step(self, batch: Batch, split: str, loader: int) -> None:
        if "examples" in batch:
            self.record(batch, loader)
        else:  # A DataLoader of the user's gives batches like those of training, which have only a loss.
            terms = int(self.loss_terms(batch))
            self.log(f"{split}/loss", self._plain_loss(batch) / terms, batch_size=terms, sync_dist=True, prog_bar=True)

    def _plain_loss(self, batch: Batch) -> Tensor:
        """As the scorer's: the task's own loss without what only training wants, on the averaged weights."""
        config, network = self.config, self.network
        self.config = replace(config, **self.plain_settings)
        self.network = network if self.average is None else self.average
        try:
            return self.summed_loss(batch) if "" in self.members else self.batch_loss(batch)
        finally:
            self.config, self.network = config, network

    def _finish_evaluation(self, split: str) -> None:
        records, data = gather_lists(self.trainer, self._records), getattr(self.trainer, "datamodule", None)
        loaders = sorted({item[-1] for item in records}, reverse=True) or [0]
        if records and type(self).forward not in (TrainingStep.forward, self.spec.module_type.forward):
            warnings.warn(
                f"The {split} metrics are those of `network`, and not of this module's own forward.", stacklevel=1
            )
        for loader in loaders:  # The first comes last, so that its evaluation and its temperatures are kept.
            self._records, is_only = [item for item in records if item[-1] == loader], loaders == [0]
            with full_precision(self.device):
                self.end_scoring(
                    data if is_only and isinstance(data, PlannedData) else None, calibrate=split == "validation"
                )
            for number, (name, value) in enumerate(self.evaluation.named(split).items()):
                name += "" if is_only else f"/dataloader_idx_{loader}"
                self.log(
                    name,
                    float(value),
                    prog_bar=not number,
                    logger=self.logs_itself and None,
                    sync_dist=True,
                    add_dataloader_idx=False,
                )


def _has_nan_loss(evaluation: Evaluation) -> bool:
    """The loss is that at the trained length. A score at a longer one may be NaN alone, and a study leaves it out."""
    return math.isnan(evaluation.metrics.get(LOSS.name, 0))
