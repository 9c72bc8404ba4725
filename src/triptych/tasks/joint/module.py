"""Any set of the tasks at once, around one encoder stack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from triptych.core import Stack
from triptych.data.loader import Batch, PlannedData
from triptych.errors import require_range
from triptych.evaluation.scorer import LOSS, Evaluation, Metric
from triptych.tasks.joint.config import MEMBERS, SHARED, JointConfig
from triptych.training.module import ModuleData, TaskModule


class JointModule(TaskModule[Any, Any]):
    """Its members lend their losses, and only this module holds weights."""

    config_type = JointConfig
    trains_every_weight_each_step = False
    why_not_sharded = "task joint, whose models share blocks"

    def set_up(self, data: ModuleData, network: nn.Module | None) -> None:
        self.members = {}
        for task, member_data in data.members.items():
            own, kind = getattr(self.config, task), MEMBERS[task].module_type
            require_range(own, f"model.{task}.", "loss_weight", low=0)
            settings = vars(own) | {name: getattr(self.config, name) for name in SHARED}
            del settings["loss_weight"]
            self.members[task] = kind(kind.config_type(**settings), member_data, nn.Identity())
        self.network = networks = self.seeded_network() if network is None else network
        for task, member in self.members.items():
            member.network = networks.get_submodule(task)
        losses = {task: member.loss_function for task, member in self.members.items() if member.loss_function}
        self.loss_function = nn.ModuleDict(losses) if losses else None

    def build_network(self, *shared: nn.Module) -> nn.Module:
        encoder = Stack(self.config.core)
        return nn.ModuleDict({task: member.build_network(encoder) for task, member in self.members.items()})

    def forward(self, task: str, *inputs: Any, **options: Any) -> Any:
        return self.members[task](*inputs, **options)

    def summed_loss(self, batch: Batch) -> Tensor:
        return self.batch_loss(batch)

    def batch_loss(self, batch: Batch) -> Tensor:
        return getattr(self.config, batch["task"]).loss_weight * self.members[batch["task"]].batch_loss(batch)

    def loss_terms(self, batch: Batch) -> Tensor | int:
        return self.members[batch["task"]].loss_terms(batch)

    def tokens_in(self, batch: Batch) -> int:
        return self.members[batch["task"]].tokens_in(batch)

    @property
    def metrics(self) -> list[Metric]:
        own = [replace(m, name=f"{task}/{m.name}") for task, member in self.members.items() for m in member.metrics]
        return [Metric("score", higher_is_better=True), replace(LOSS, per_token=any(m.per_token for m in own)), *own]

    @property
    def main_metrics(self) -> list[str]:
        return [f"{task}/{member.metrics[0].name}" for task, member in self.members.items()]

    def combine(self, parts: dict[str, Evaluation], rows: Sequence[int], data: PlannedData | None) -> Evaluation:
        """Adds the tasks' mean loss, and `score`, which is the mean of their main metrics on a scale from 0 to 1."""
        main = {task: self.members[task].metrics[0] for task in parts}
        shares = {task: part.metrics[main[task].name] / main[task].scale for task, part in parts.items()}
        metrics = {
            "score": float(np.mean([own if main[task].higher_is_better else 1 - own for task, own in shares.items()])),
            "loss": float(np.mean([part.metrics["loss"] for part in parts.values()])),
        }
        metrics |= {f"{task}/{name}": value for task, part in parts.items() for name, value in part.metrics.items()}
        signatures = {f"{task}/{name}": text for task, part in parts.items() for name, text in part.signatures.items()}
        return Evaluation(metrics, signatures=signatures, parts=parts)
