"""Several tasks' data as one stream of batches, each from a single task."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from triptych.data.documents import DocumentData
from triptych.data.images import ImageData
from triptych.data.loading import Collate
from triptych.data.module import DataModule
from triptych.data.options import DocumentOptions, ImageOptions, TranslationOptions
from triptych.data.plan import Plan, Share
from triptych.data.serving import BatchServer
from triptych.data.translation import TranslationData
from triptych.errors import require, require_range

MEMBERS: dict[str, type[DataModule[Any]]] = {
    "translation": TranslationData,
    "documents": DocumentData,
    "images": ImageData,
}
"""The tasks that have an encoder to share."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How many passes over each task's data make one joint epoch. Fractions carry over into the next epoch."""

    translation: float = 1.0
    documents: float = 1.0
    images: float = 1.0

    def __post_init__(self) -> None:
        require_range(self, "data.sampling.", *MEMBERS, low=1e-6, high=1000)


@dataclass(frozen=True, kw_only=True)
class JointOptions:
    tasks: list[Literal["translation", "documents", "images"]] = field(
        default_factory=lambda: ["translation", "documents", "images"]
    )
    """The tasks to train. The settings of the others are not used."""
    sampling: Sampling = field(default_factory=Sampling)
    num_workers: int = 0
    """Processes that load training batches, for each device."""
    translation: TranslationOptions = field(default_factory=TranslationOptions)
    documents: DocumentOptions = field(default_factory=DocumentOptions)
    images: ImageOptions = field(default_factory=ImageOptions)

    def __post_init__(self) -> None:
        require(
            self.tasks and len(set(self.tasks)) == len(self.tasks), "data.tasks must name one task or more, each once."
        )
        require_range(self, "data.", "num_workers", low=0)
        for task in self.tasks:
            require(
                getattr(self, task).path, f"data.{task}.path is not set: set it, or leave {task} out of data.tasks."
            )
            require(
                not getattr(self, task).num_workers, f"data.{task}.num_workers has no effect: set data.num_workers."
            )


class JointPlan:
    """Draws, for each batch, which task's plan it comes from. Every epoch has the same number from each."""

    def __init__(self, plans: dict[str, Plan], sampling: Sampling) -> None:
        self.plans = plans
        self.counts = {task: max(1, round(getattr(sampling, task) * len(plan))) for task, plan in plans.items()}

    def __len__(self) -> int:
        return sum(self.counts.values())

    def shares(
        self, seed: int, epoch: int, *, start: int = 0, accumulate: int = 1, rank: int = 0, ranks: int = 1
    ) -> Iterator[Share]:
        order = np.random.default_rng([seed, epoch]).permutation(
            np.repeat(list(self.counts), list(self.counts.values()))
        )
        streams = {task: self._stream(task, seed, epoch, rank, ranks) for task in self.plans}
        for number, task in enumerate(order.tolist()):
            share = next(streams[task])
            if number >= start:
                # Tokens and examples do not add up, so a step is the mean of its batches' means.
                in_step = min(accumulate, len(order) - (number - number % accumulate))
                yield share._replace(task=task, scale=share.scale / in_step, units=1)

    def _stream(self, task: str, seed: int, epoch: int, rank: int, ranks: int) -> Iterator[Share]:
        plan = self.plans[task]
        first_pass, start = divmod(epoch * self.counts[task], len(plan))
        for own_epoch in itertools.count(first_pass):
            yield from plan.shares(
                seed, own_epoch, start=start if own_epoch == first_pass else 0, rank=rank, ranks=ranks
            )


class JointData(BatchServer):
    options_type = JointOptions
    unit = "batches"

    @cached_property
    def members(self) -> dict[str, DataModule[Any]]:
        chosen = [task for task in MEMBERS if task in self.options.tasks]
        return {task: MEMBERS[task](getattr(self.options, task), self.seed) for task in chosen}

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

    def collates(self, *, training: bool) -> dict[str, Collate]:
        return {task: data.collates(training=training)[""] for task, data in self.members.items()}

    def evaluation_shares(self, split: str, rank: int, ranks: int) -> list[Share]:
        return [
            share._replace(task=task)
            for task, data in self.members.items()
            for share in data.evaluation_shares(split, rank, ranks)
        ]
