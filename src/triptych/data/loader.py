"""Serves a batch plan to Lightning: each rank gets its shard of every batch, from where training stands."""

import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from triptych._support.private_api import next_batch
from triptych._support.seeds import lightning_seed, seeded_rng
from triptych.data.description import Preprocessing
from triptych.data.plan import Plan, Shard
from triptych.data.spawning import loader_arguments
from triptych.data.workers import fitting_in_shared_memory, spare_cores
from triptych.errors import require
from triptych.registry import TaskSpec, find_task

logger = logging.getLogger(__name__)

Batch = dict[str, Any]


class PlannedData(LightningDataModule, ABC):
    """A LightningDataModule that serves one global batch plan. `DataModule` is the one for a single task."""

    task: ClassVar[str]
    """Names the task, or gives its source. It is not needed when `TaskSpec.build_data` builds the module."""
    options_type: ClassVar[type]
    unit: ClassVar[str] = "examples"
    """Throughput is counted in this unit."""

    def __init__(
        self, options: Any = None, seed: int | None = None, inherited: Preprocessing | None = None, **settings: Any
    ) -> None:
        """`settings` are keys of the `data` section. `inherited` is the preprocessing of a model to start from.

        `seed` also seeds a module that is built on this data. Default: that of `lightning.seed_everything`, or 0.
        """
        super().__init__()
        if seed is None:
            seed = lightning_seed() or 0
        if isinstance(settings.get("path"), os.PathLike):
            settings["path"] = os.fspath(settings["path"])
        if options is None or settings:
            options = self.options_type(**settings) if options is None else replace(options, **settings)
        self.options, self.seed, self.inherited = options, seed, inherited
        self.epoch = 0
        """The next pass over the training data is this epoch, unless a Trainer is fitting this module."""
        self.repeats_first_epoch = False
        """Serves the same batches in every epoch, for `trainer.overfit_batches`."""

    @cached_property
    def spec(self) -> TaskSpec:
        return find_task(self.task)

    @property
    def parts(self) -> Sequence[Any]:
        """Lists the data of each of `TaskModule.parts`."""
        return [self]

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @property
    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Returns what `triptych data` shows, which includes at least a `fingerprint`."""

    @property
    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Returns the part of the summary that results.json keeps."""

    @property
    @abstractmethod
    def default_epochs(self) -> int:
        """Returns how many epochs a run trains when its config sets neither epochs nor steps."""

    @abstractmethod
    def batch_of(self, shard: Shard) -> Batch:
        """Builds a shard's training batch."""

    @abstractmethod
    def evaluation_shards(self, split: str, rank: int, ranks: int) -> list[Shard]:
        """Returns a rank's shards of a held-out split."""

    @abstractmethod
    def examples_of(self, shard: Shard) -> list[Any]:
        """Returns the examples of one of those shards."""

    @property
    def has_validation(self) -> bool:
        return bool(self.evaluation_shards("validation", 0, 1))

    def prepare_data(self) -> None:
        _ = self.summary

    def setup(self, stage: str) -> None:
        """Checks that the ranks have the same seed and examples, since each finds its cache entry by itself."""
        if self.trainer and self.trainer.world_size > 1:
            own = self.summary["fingerprint"]
            fingerprint, seed = self.trainer.strategy.broadcast((own, self.seed))
            require(seed == self.seed, "The data's seed differs from rank 0's: seed every rank alike, and first.")
            require(
                fingerprint == own,
                "The data differs from rank 0's: give each node the same files, and change none while a run starts.",
            )

    def train_dataloader(self) -> DataLoader[Batch]:
        workers = self._chosen_workers() if self.options.num_workers is None else self.options.num_workers
        return DataLoader(
            **loader_arguments(_Batches(self), workers),
            batch_size=None,
            sampler=self._sampler_type(self, lambda: len(self.plan), self._remaining_shards),
            collate_fn=_unchanged,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("validation", self._rank_and_ranks)

    def validation_batches(self) -> DataLoader[Batch]:
        """Returns every validation batch, and not only this rank's."""
        return self._evaluation_loader("validation", lambda: (0, 1))

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("test", self._rank_and_ranks)

    def __getstate__(self) -> dict[str, Any]:
        # A worker gets a copy of this module, and has no use for the Trainer or for pretrained weights.
        return {**vars(self), "trainer": None, "inherited": None}

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    @property
    def _overfits(self) -> bool:
        return bool(getattr(self.trainer, "overfit_batches", 0))

    @property
    def _sampler_type(self) -> "type[_Shards]":
        return _RepeatedShards if self._overfits else _Shards

    def _chosen_workers(self) -> int:
        # On a CPU the model needs the cores. Only Linux says how much shared memory there is for batches.
        if self.trainer is None or self.trainer.strategy.root_device.type == "cpu" or sys.platform != "linux":
            return 0
        useful = max(part.useful_workers for part in self.parts)
        workers, ranks = min(useful, spare_cores(self.trainer), len(self.plan)), self.trainer.world_size
        batches = (_Batches(part)[next(part.plan.shards(0, 0, ranks=ranks))].values() for part in self.parts)
        size = max(sum(part.nbytes for part in batch if isinstance(part, torch.Tensor)) for batch in batches)
        fitting = fitting_in_shared_memory(size, self.trainer)
        if fitting < workers:
            logger.warning(
                f"/dev/shm has room for the batches of {fitting} loading processes a device, and {workers} would be "
                "of use. Enlarge it, as with docker run --shm-size, or set --data.num_workers."
            )
        elif workers:
            logger.info(f"Loading batches with --data.num_workers {workers}.")
        return min(workers, fitting)

    def _rank_and_ranks(self) -> tuple[int, int]:
        if trainer := self._running_trainer:
            return trainer.global_rank, trainer.world_size
        # A Trainer that is given the loaders does not tell their module about itself.
        return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)

    def _remaining_shards(self) -> Iterator[Shard]:
        rank, ranks = self._rank_and_ranks()
        if (trainer := self._running_trainer) is None:
            return self._next_epoch(rank, ranks)
        (epoch, start), accumulate = next_batch(trainer), trainer.accumulate_grad_batches
        epoch = 0 if self.repeats_first_epoch or self._overfits else epoch
        return self.plan.shards(self.seed, epoch, start=start, accumulate=accumulate, rank=rank, ranks=ranks)

    def _next_epoch(self, rank: int, ranks: int) -> Iterator[Shard]:
        # As a generator, this counts the epoch only when it is read. A loader with workers also makes an iterator that
        # it never reads.
        self.epoch += 1
        yield from self.plan.shards(self.seed, self.epoch - 1, rank=rank, ranks=ranks)

    def _evaluation_loader(self, split: str, place: Callable[[], tuple[int, int]]) -> DataLoader[Batch]:
        def shards() -> list[Shard]:
            return self.evaluation_shards(split, *place())

        sampler = self._sampler_type(self, lambda: len(shards()), lambda: iter(shards()))
        return DataLoader(_Batches(self, training=False), batch_size=None, sampler=sampler, collate_fn=_unchanged)


class _Shards(DistributedSampler[Shard]):
    """A sampler that asks for its shards only when iterated, by which time a resumed run knows its position.

    Being a DistributedSampler tells Lightning that the ranks have their shards already.
    """

    def __init__(self, data: PlannedData, count: Callable[[], int], shards: Callable[[], Iterator[Shard]]) -> None:
        self.data, self.count, self.shards = data, count, shards

    def __len__(self) -> int:
        return self.count()

    def __iter__(self) -> Iterator[Shard]:
        return self.shards()

    def set_epoch(self, epoch: int) -> None:
        self.data.epoch = epoch


class _RepeatedShards(_Shards, SequentialSampler):  # type: ignore[misc]
    """Under `overfit_batches`, Lightning replaces any sampler that is not a SequentialSampler."""


class _Batches(Dataset[Batch]):
    """Makes a shard's batch. Its randomness comes from the shard's seed, so workers change nothing."""

    def __init__(self, data: PlannedData, *, training: bool = True) -> None:
        self.data, self.training = data, training

    def __getitem__(self, shard: Shard) -> Batch:  # type: ignore[override]
        with seeded_rng(shard.seed):
            batch = self.data.batch_of(shard) if self.training else {"examples": self.data.examples_of(shard)}
        return {**batch, **shard._asdict(), "rows": shard.rows.tolist()}


def _unchanged(batch: Any) -> Batch:
    return batch
