"""Several tasks' data as one stream of batches, each from a single task."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from triptych.data.loader import PlannedData
from triptych.data.plan import Plan, Shard
from triptych.errors import InputError, require, require_range
from triptych.registry import TaskSpec, built_in_tasks

MEMBERS = {spec.name: spec for spec in built_in_tasks() if spec.shares_encoder}


def with_members(base: type, field_of: Callable[[TaskSpec], tuple[Any, Any]]) -> Any:
    """Makes a dataclass that adds to `base` a field for each task, of the type and default that `field_of` gives."""
    added = [(name, *field_of(spec)) for name, spec in MEMBERS.items()]
    namespace = {"__doc__": base.__doc__, "__module__": base.__module__}
    return make_dataclass(base.__name__[1:], added, bases=(base,), namespace=namespace, frozen=True, kw_only=True)


def section(kind: type) -> tuple[type, Any]:
    return kind, field(default_factory=kind)


@dataclass(frozen=True, kw_only=True)
class _Sampling:
    """How many passes over each task's data make one joint epoch. Fractions carry over into the next epoch."""

    def __post_init__(self) -> None:
        require_range(self, "data.sampling.", *MEMBERS, low=1e-6, high=1000)


Sampling = with_members(_Sampling, lambda _: (float, 1.0))


@dataclass(frozen=True, kw_only=True)
class _JointOptions:
    """The data of each task, and how they are mixed."""

    tasks: list[Literal[*MEMBERS]] = field(default_factory=lambda: list(MEMBERS))  # type: ignore[valid-type]
    """The tasks to train. The settings of the others are not used."""
    sampling: Sampling = field(default_factory=Sampling)  # type: ignore[valid-type]
    num_workers: int | None = None
    """Processes that load training batches, for each device. Default: chosen from the device and the data."""

    def __post_init__(self) -> None:
        if not (self.tasks and len(set(self.tasks)) == len(self.tasks)):
            raise InputError("data.tasks must name one task or more, each once.")
        require_range(self, "data.", "num_workers", low=0)
        for task in self.tasks:
            own = getattr(self, task)
            require(own.path, f"data.{task}.path is not set: set it, or leave {task} out of data.tasks.")
            require(not own.num_workers, f"data.{task}.num_workers has no effect: set data.num_workers.")


JointOptions = with_members(_JointOptions, lambda spec: section(spec.data_type.options_type))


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
