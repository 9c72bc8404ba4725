"""Validating and testing a joint model. Each task scores its own batches, and the scores are then combined."""

from typing import Any

import numpy as np
from lightning import Trainer

from triptych.data.loader import Batch
from triptych.evaluation.scorer import Evaluation
from triptych.training.scoring import Scoring


class JointScoring(Scoring):
    def begin(self, *, quick: bool, copied: bool = False) -> None:
        networks = self.module.evaluated_network(copied=copied)
        for task, member in self.module.members.items():
            member.scoring.use(member.scoring.saved or member.as_predictor(networks.get_submodule(task)), quick=quick)

    def record(self, batch: Batch, loader: int = 0) -> None:
        self.module.members[batch["task"]].scoring.record(batch, loader)

    def gather(self, trainer: Trainer) -> set[int]:
        return {loader for member in self.module.parts for loader in member.scoring.gather(trainer)}

    def finish(self, split: str, data: Any = None, loader: int = 0) -> None:
        scored = {}
        for task, member in self.module.members.items():
            member.scoring.finish(split, data and data.members[task], loader)
            if member.scoring.evaluation.metrics:
                scored[task] = member.scoring.evaluation
        self.evaluation = self._combined(scored) if scored else Evaluation({})

    def _combined(self, scored: dict[str, Evaluation]) -> Evaluation:
        """Adds the tasks' mean loss, and `score`, which is the mean of their main metrics on a scale from 0 to 1."""
        main = {task: self.module.members[task].metrics[0] for task in scored}
        shares = {task: own.metrics[main[task].name] / main[task].scale for task, own in scored.items()}
        metrics = {
            "score": float(np.mean([own if main[task].higher_is_better else 1 - own for task, own in shares.items()])),
            "loss": float(np.mean([own.metrics["loss"] for own in scored.values()])),
        }
        metrics |= {f"{task}/{name}": value for task, own in scored.items() for name, value in own.metrics.items()}
        signatures = {f"{task}/{name}": text for task, own in scored.items() for name, text in own.signatures.items()}
        return Evaluation(metrics, signatures=signatures)
