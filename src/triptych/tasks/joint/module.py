"""Any set of the tasks at once, around one encoder stack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from triptych.core import Stack
from triptych.data.loader import Batch
from triptych.errors import InputError, listing, require, require_range
from triptych.evaluation.scorer import LOSS, Metric
from triptych.models.predictor import Predictor
from triptych.tasks.joint.config import MEMBERS, SHARED, JointConfig
from triptych.tasks.joint.scoring import JointScoring
from triptych.tasks.joint.unused import UNUSED_RULES, in_own_task
from triptych.training.module import ModuleData, TaskModule
from triptych.training.operations import mean_batch


class JointModule(TaskModule[Any, Any]):
    """Its members lend their losses, and only this module holds weights."""

    config_type, scoring_type = JointConfig, JointScoring
    unused_rules, in_context = UNUSED_RULES, staticmethod(in_own_task)
    trains_every_weight_each_step = False
    why_not_sharded = "task joint, whose models share blocks"

    def set_up(self, data: ModuleData, network: nn.Module | None) -> None:
        self.members: dict[str, TaskModule[Any, Any]] = {}
        for member_data in data.parts:
            task = member_data.spec.name
            own, kind = getattr(self.config, task), MEMBERS[task].module_type
            require_range(own, f"model.{task}.", "loss_weight", low=0)
            settings = vars(own) | {name: getattr(self.config, name) for name in SHARED}
            del settings["loss_weight"]
            self.members[task] = kind(kind.config_type(**settings), member_data, nn.Identity())
        self.network = networks = self.seeded_network() if network is None else network
        for task, member in self.members.items():
            member.part_name, member.network = task, networks.get_submodule(task)
        losses = {task: member.loss_function for task, member in self.members.items() if member.loss_function}
        self.loss_function = nn.ModuleDict(losses) if losses else None

    @property
    def parts(self) -> Sequence[TaskModule[Any, Any]]:
        return list(self.members.values())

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

    def operations_per_unit(self, data: Any) -> float:
        each = {
            task: mean_batch(member.to(self.device), data.members[task])[0] for task, member in self.members.items()
        }
        return sum(each[task] * count for task, count in data.plan.counts.items()) / len(data.plan)

    def tokens_in(self, batch: Batch) -> int:
        return self.members[batch["task"]].tokens_in(batch)

    @property
    def metrics(self) -> list[Metric]:
        own = [replace(m, name=f"{task}/{m.name}") for task, member in self.members.items() for m in member.metrics]
        return [Metric("score", higher_is_better=True), replace(LOSS, per_token=any(m.per_token for m in own)), *own]

    @property
    def main_metrics(self) -> list[str]:
        return [f"{task}/{member.metrics[0].name}" for task, member in self.members.items()]

    @property
    def constant_metrics(self) -> list[str]:
        return [f"{task}/{name}" for task, member in self.members.items() for name in member.constant_metrics]

    def setup(self, stage: str) -> None:
        for task, member in self.members.items():
            member.start.setup(stage, self.planned_data and self.planned_data.members.get(task))

    def on_predict_epoch_start(self) -> None:
        def refuse(inputs: Any) -> None:
            raise InputError("To predict with one of several tasks, use `module.predictor(TASK)`.")

        self._predict = refuse

    def predictor(self, task: str = "") -> Predictor[Any, Any, Any]:
        require(task in self.members, f"Choose the task among {listing(self.members)}.")
        return self.members[task].as_predictor(self.evaluated_network(copied=True).get_submodule(task))
