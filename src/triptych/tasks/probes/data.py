"""A probe's data: new batches at every step, and fixed held-out examples."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triptych.data.corpus import Corpus, CorpusFacts
from triptych.data.files.layout import SPLITS
from triptych.data.loader import Batch
from triptych.data.module import DataModule
from triptych.data.plan import BatchPlan, Shard
from triptych.data.reader import Example, Reader
from triptych.data.sources import Source
from triptych.errors import require
from triptych.tasks.probes import problems
from triptych.tasks.probes.config import MOST_EXAMPLES_IN_EPOCH, ProbeOptions
from triptych.tasks.probes.predictor import ProbeDescription
from triptych.tasks.probes.problems import NO_ANSWER, Probe, build_probe


class ProbeReader(Reader[ProbeOptions]):
    """Its training split is only a sample, whose fingerprint tells when the generator has changed."""

    @cached_property
    def probe(self) -> Probe:
        options = self.options
        return build_probe(options.path, options.length, options.symbols, swaps=options.swaps)

    @cached_property
    def source(self) -> Source:
        # The generator's code stands in for files, so that an edit to it renews the cache.
        return Source({split: [] for split in SPLITS}, [self.options.path, inspect.getsource(problems)])

    def examples(self, split: str) -> Iterator[Example]:
        probe = self.probe
        for length in probe.trained_lengths if split == "train" else probe.accuracies:
            random = np.random.default_rng([1 + SPLITS.index(split), self.options.split_seed, length])
            for number in range(1, math.ceil(self.options.held_out * min(1, probe.length / length)) + 1):
                tokens, place = probe.draw(random, length), f"example {number} of {length} {probe.unit}"
                yield Example(place, probe.spell(tokens), probe.spell(probe.answers(tokens)))


class FreshPlan(BatchPlan):
    """Plans new examples each epoch. A row is an example's seed, so devices change no batch. A batch has one length."""

    def __init__(self, probe: Probe, batch_size: int, batches: int) -> None:
        self.batch_size, self.lengths = batch_size, np.resize(probe.trained_lengths[::-1], batches)
        drawn = {length: probe.draw(np.random.default_rng(0), length) for length in probe.trained_lengths}
        answers = {length: (probe.answers(tokens) != NO_ANSWER).sum() for length, tokens in drawn.items()}
        super().__init__(np.arange(batches * batch_size), np.repeat([answers[n] for n in self.lengths], batch_size))

    def __len__(self) -> int:
        return len(self.lengths)

    def length_at(self, row: int) -> int:
        return int(self.lengths[row % MOST_EXAMPLES_IN_EPOCH // self.batch_size])

    def _draw(self, random: np.random.Generator) -> list[np.ndarray]:
        return list(random.permutation(self.rows.reshape(-1, self.batch_size)))

    def shards(self, seed: int, epoch: int, **place: int) -> Iterator[Shard]:
        first = np.random.default_rng([seed, epoch, 1]).integers(2**36) * MOST_EXAMPLES_IN_EPOCH
        return (shard._replace(rows=first + shard.rows) for shard in super().shards(seed, epoch, **place))


class ProbeData(DataModule[ProbeOptions, ProbeDescription]):
    task = "probes"
    options_type, reader_type = ProbeOptions, ProbeReader
    is_generated = True
    unit = "answers"

    def reader(self, description: ProbeDescription | None = None) -> ProbeReader:
        if description is None:
            return ProbeReader(self.options)
        require(self.options.path == description.path, f"This model is scored only on {description.path}.")
        trained = replace(self.options, length=description.length, symbols=description.symbols, swaps=description.swaps)
        return ProbeReader(trained)

    def describe(
        self, folder: Path, reader: ProbeReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[ProbeDescription, dict[str, Any]]:
        probe = reader.probe
        longest = len(probe.draw(np.random.default_rng(0), max(probe.accuracies)))
        sizes: dict[str, Any] = {"length": probe.length, "symbols": probe.symbols, "max_length": longest}
        description = ProbeDescription(path=self.options.path, swaps=self.options.swaps, **sizes)
        if self.inherited:
            origin = self.inherited.description
            require(
                (origin.path, origin.symbols) == (description.path, description.symbols),
                f"model.pretrained is a model of {origin.path} with {origin.symbols} symbols: train it on those.",
            )
        return description, sizes

    @cached_property
    def summary(self) -> dict[str, Any]:
        summary = super().summary
        return summary | {"splits": summary["splits"] | {"train": self.options.batch_size * self.options.epoch_batches}}

    @cached_property
    def plan(self) -> FreshPlan:
        return FreshPlan(self.description.probe, self.options.batch_size, self.options.epoch_batches)

    def collate(self, rows: np.ndarray) -> Batch:
        probe, length = self.description.probe, self.plan.length_at(rows[0])
        # These are the words that numpy would make of [0, row], one row at a time.
        seeds = np.stack([np.zeros_like(rows), rows % 2**32, rows // 2**32], axis=1).astype(np.uint32)
        inputs = np.array([probe.draw(np.random.default_rng(seed), length) for seed in seeds])
        targets = np.array(list(map(probe.answers, inputs)))
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}
