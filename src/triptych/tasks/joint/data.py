"""Several tasks' data as one stream of batches, each from a single task."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from triptych.data.loader import Batch, PlannedData
from triptych.data.plan import Plan, Shard
from triptych.tasks.joint.config import MEMBERS, JointOptions


class JointPlan:
    """Draws, for each batch, which task's plan it comes from. Every epoch has the same number from each."""

    def __init__(self, plans: dict[str, Plan], sampling: Any) -> None:
        self.plans = plans
        self.counts = {task: max(1, round(getattr(sampling, task) * len(plan))) for task, plan in plans.items()}

    def __len__(self) -> int:
        return sum(self.counts.values())

    def shards(
        self, seed: int, epoch: int, *, start: int = 0, accumulate: int = 1, rank: int = 0, ranks: int = 1
    ) -> Iterator[Shard]:
        order = np.random.default_rng([seed, epoch]).permutation(
            np.repeat(list(self.counts), list(self.counts.values()))
        )
        streams = {task: self._stream(task, seed, epoch, rank, ranks) for task in self.plans}
        for number, task in enumerate(order.tolist()):
            shard = next(streams[task])
            if number >= start:
                # Tokens and examples do not add up, so a step is the mean of its batches' means.
                in_step = min(accumulate, len(order) - (number - number % accumulate))
                yield shard._replace(
                    task=task, scale=shard.scale / in_step, units=1, shards_per_step=ranks * accumulate
                )

    def _stream(self, task: str, seed: int, epoch: int, rank: int, ranks: int) -> Iterator[Shard]:
        plan = self.plans[task]
        first_pass, start = divmod(epoch * self.counts[task], len(plan))
        for own_epoch in itertools.count(first_pass):
            yield from plan.shards(
                seed, own_epoch, start=start if own_epoch == first_pass else 0, rank=rank, ranks=ranks
            )


class JointData(PlannedData):
    task = "joint"
    options_type = JointOptions
    unit = "batches"

    @cached_property
    def members(self) -> dict[str, Any]:
        chosen = [task for task in MEMBERS if task in self.options.tasks]
        return {task: MEMBERS[task].build_data(getattr(self.options, task), self.seed) for task in chosen}

    @property
    def parts(self) -> list[Any]:
        return list(self.members.values())

    @property
    def default_epochs(self) -> int:
        return min(data.default_epochs for data in self.parts)

    def batch_of(self, shard: Shard) -> Batch:
        return self.members[shard.task].batch_of(shard)

    def evaluation_shards(self, split: str, rank: int, ranks: int) -> list[Shard]:
        return [
            shard._replace(task=task)
            for task, data in self.members.items()
            for shard in data.evaluation_shards(split, rank, ranks)
        ]

    def examples_of(self, shard: Shard) -> list[Any]:
        return self.members[shard.task].examples_of(shard)

    @cached_property
    def plan(self) -> JointPlan:
        return JointPlan({task: data.plan for task, data in self.members.items()}, self.options.sampling)

    @cached_property
    def summary(self) -> dict[str, Any]:
        tasks = {task: data.summary for task, data in self.members.items()}
        fingerprint = {f"{task} {part}": value for task in tasks for part, value in tasks[task]["fingerprint"].items()}
        return {"tasks": tasks, "fingerprint": fingerprint}

    @property
    def record(self) -> dict[str, Any]:
        return {**self.summary, "tasks": {task: data.record for task, data in self.members.items()}}
