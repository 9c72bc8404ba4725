"""Any set of the tasks at once, around one encoder stack."""

from dataclasses import dataclass, field, fields, make_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triptych.core import CoreConfig, Stack
from triptych.data.joint import MEMBERS, JointData
from triptych.data.loading import Batch
from triptych.errors import require_range
from triptych.runs.predictor import Predictor
from triptych.tasks.base import Task, TrainingConfig
from triptych.tasks.single import SingleTask
from triptych.tasks.table import SINGLE_TASKS
from triptych.training.evaluation import Evaluation

_MEMBERS = {task: SINGLE_TASKS[task] for task in MEMBERS}
_FINE_TUNING = ["pretrained", "frozen_layers"]
_SHARED = ["core", *(shared.name for shared in fields(TrainingConfig))]


def _own_settings(task: str) -> Any:
    """A task's config without what the tasks share, and with the weight of its loss."""
    own: list[Any] = [
        (f.name, f.type, field(default=f.default, default_factory=f.default_factory))  # type: ignore[call-overload]
        for f in fields(_MEMBERS[task].config_type)
        if f.name not in _SHARED + _FINE_TUNING
    ]
    documented = {"__doc__": f"The {task} task's own settings, and its loss_weight."}
    return make_dataclass(
        task.title(), [*own, ("loss_weight", float, 1.0)], namespace=documented, frozen=True, kw_only=True
    )


_Translation, _Documents, _Images = map(_own_settings, _MEMBERS)


@dataclass(frozen=True, kw_only=True)
class JointConfig(TrainingConfig):
    """Several models with one encoder, and their training."""

    core: CoreConfig = field(default_factory=CoreConfig)
    translation: _Translation = field(default_factory=_Translation)  # type: ignore[valid-type]
    documents: _Documents = field(default_factory=_Documents)  # type: ignore[valid-type]
    images: _Images = field(default_factory=_Images)  # type: ignore[valid-type]


class JointPredictor(dict[str, Predictor]):
    def save(self, folder: Path) -> None:
        """Each task's model is whole in a folder of its own."""
        for task, predictor in self.items():
            predictor.save(folder / task)


class JointTask(Task):
    config_type = JointConfig
    data_type = JointData
    trains_every_weight_each_step = False

    def __init__(self, config: JointConfig, data: JointData) -> None:
        super().__init__(config, data)
        # A plain dict: the members lend their losses and metrics, and only this module holds weights.
        self.members: dict[str, SingleTask] = {}
        for task, member_data in data.members.items():
            own = getattr(config, task)
            require_range(own, f"model.{task}.", "loss_weight", low=0)
            settings = {name: getattr(config if name in _SHARED else own, name) for name in [*vars(own), *_SHARED]}
            del settings["loss_weight"]
            self.members[task] = _MEMBERS[task](_MEMBERS[task].config_type(**settings), member_data)

    @property
    def metric_names(self) -> list[str]:
        return [
            "score",
            "loss",
            *(f"{task}/{name}" for task, member in self.members.items() for name in member.metric_names),
        ]

    @property
    def default_epochs(self) -> int:
        return min(member.default_epochs for member in self.members.values())

    def build_network(self) -> nn.Module:
        encoder = Stack(self.config.core)
        return nn.ModuleDict({task: member.build_network(encoder) for task, member in self.members.items()})

    def configure_model(self) -> None:
        super().configure_model()
        for task, member in self.members.items():
            member.network = self.network[task]

    def summed_loss(self, batch: Batch) -> Tensor:
        return getattr(self.config, batch["task"]).loss_weight * self.members[batch["task"]].summed_loss(batch)

    def tokens_in(self, batch: Batch) -> int:
        return self.members[batch["task"]].tokens_in(batch)

    def predictor_for(self, network: Any) -> JointPredictor:
        return JointPredictor({task: member.predictor_for(network[task]) for task, member in self.members.items()})

    def load_predictor(self, folder: Path, device: torch.device) -> JointPredictor:
        return JointPredictor(
            {task: member.load_predictor(folder / task, device) for task, member in self.members.items()}
        )

    def calibrate(self, predictor: JointPredictor, evaluation: Evaluation) -> None:
        for task, part in evaluation.parts.items():
            self.members[task].calibrate(predictor[task], part)

    def evaluate_batch(self, predictor: JointPredictor, batch: Batch, *, final: bool) -> list[Any]:
        task = batch["task"]
        return [(task, output) for output in self.members[task].evaluate_batch(predictor[task], batch, final=final)]

    def score(self, predictor: JointPredictor, rows: np.ndarray, outputs: list[Any]) -> Evaluation:
        """Beside each task's metrics: `score`, the mean of their main ones from 0 to 1, and their mean loss."""
        parts = {}
        for task, member in self.members.items():
            if own := [position for position, (name, _) in enumerate(outputs) if name == task]:
                parts[task] = member.score(predictor[task], rows[own], [outputs[position][1] for position in own])
        main = [p.metrics["bleu"] / 100 if "bleu" in p.metrics else p.metrics["macro_f1"] for p in parts.values()]
        overall = {"score": float(np.mean(main)), "loss": float(np.mean([p.metrics["loss"] for p in parts.values()]))}
        return Evaluation(
            overall | {f"{task}/{name}": value for task, part in parts.items() for name, value in part.metrics.items()},
            samples=[],
            signatures={
                f"{task}/{name}": text for task, part in parts.items() for name, text in part.signatures.items()
            },
            parts=parts,
        )
