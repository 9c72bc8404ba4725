"""The base class of each task's DataModule, which prepares its data into the cache and serves batches."""

import hashlib
import json
import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter
from torch.utils.data import DataLoader

from triptych.data.cache import cache_key, cached_folder, naming_the_cache
from triptych.data.code_version import version_of
from triptych.data.corpus import Corpus, CorpusFacts, write_corpus
from triptych.data.description import Described
from triptych.data.loader import Batch, PlannedData
from triptych.data.marks import input_marks
from triptych.data.options import having_role, labeller_of
from triptych.data.plan import BatchPlan, ExamplePlan, Shard, evaluation_shards
from triptych.data.reader import Example, Options, Reader
from triptych.data.stored_tokenizer import load_tokenizer
from triptych.data.tokenizer import TOKENIZER_FILE, Tokenizer
from triptych.data.trained_on import TRAINED_ON_FILE, TrainedOn
from triptych.errors import listing

logger = logging.getLogger(__name__)

_SUMMARY, _DESCRIPTION = "summary.json", "description.json"
_EVALUATION_BATCH = 128


_PLENTY_OF_EXAMPLES, _LONGEST_STRETCH = 9000, 10


class Length(NamedTuple):
    """A run aims for `steps` steps, but stays between the fewest and the most epochs."""

    steps: int
    fewest_epochs: int
    most_epochs: int


class DataModule(PlannedData, Generic[Options, Described]):
    """Prepares one task's data once, into the cache. A task adds `reader_type`, `describe` and `collate`."""

    reader_type: ClassVar[type[Reader[Any]]]
    input_type: ClassVar[pa.DataType] = pa.string()
    target_type: ClassVar[pa.DataType] = pa.string()
    """Examples are stored in these Arrow types. A list of strings holds classes, which stratify the splits."""
    is_running_text: ClassVar[bool] = False
    """It is true if examples are cut from longer texts, at places that differ from file to file."""
    is_generated: ClassVar[bool] = False
    """It is true if training generates new examples at every step, and so has none to record."""
    epochs_on_plenty: ClassVar[int] = 6
    fine_tuning: ClassVar[Length | None] = None
    """A run from a pretrained model has this default length, if it is set."""
    options: Options

    def reader(self, description: Described | None = None) -> Reader[Options]:
        """Given a trained model's description, the reader gives examples that fit that model."""
        return self.reader_type(self.options)

    @abstractmethod
    def describe(
        self, folder: Path, reader: Any, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[Described, dict[str, Any]]:
        """Returns the description, and additions to the summary. What batches are made from can go into `folder`."""

    @abstractmethod
    def collate(self, rows: np.ndarray) -> Batch:
        """Builds a training batch of tensors, with one row for each example."""

    def marks(self, examples: list[Example]) -> Iterable[Sequence[int]]:
        """Returns each example's hashes, of which copies share one. A task adds hashes of what its model reads."""
        return input_marks(examples)

    def batch_of(self, shard: Shard) -> Batch:
        """Builds a shard's batch. A task overrides it if batches depend on more than their rows, such as the epoch."""
        return self.collate(shard.rows)

    @cached_property
    def plan(self) -> BatchPlan:
        return ExamplePlan(self.corpus.splits["train"], self.options.batch_size)  # type: ignore[attr-defined]

    @property
    def default_epochs(self) -> int:
        """A small data set has few steps in an epoch, so it gets more of them."""
        if self.inherited and (length := self.fine_tuning):
            return min(max(round(length.steps / len(self.plan)), length.fewest_epochs), length.most_epochs)
        stretch = (_PLENTY_OF_EXAMPLES / len(self.plan.rows)) ** 0.5
        return round(self.epochs_on_plenty * min(max(1, stretch), _LONGEST_STRETCH))

    @property
    def is_augmented(self) -> bool:
        """Tells whether a training example may differ from what evaluation reads."""
        return True

    @property
    def training_lengths(self) -> np.ndarray | None:
        """Returns how much of each example a training batch holds on average, once it is cut or cropped."""
        return self.lengths

    @property
    def lengths(self) -> np.ndarray | None:
        """Returns each example's length in tokens, if it is known. Evaluation then batches similar lengths."""
        return None

    @property
    def useful_workers(self) -> int:
        """Returns how many loading processes keep a GPU busy. Batches that are only looked up need few."""
        return 2

    @property
    def preparation_settings(self) -> dict[str, Any]:
        """Returns the options that the prepared data depends on."""
        ignored = having_role(self.options, "batches")
        settings = {name: value for name, value in asdict(self.options).items() if name not in ignored}
        return settings | {"path": None}  # The cache key covers the files themselves.

    @cached_property
    def folder(self) -> Path:
        """Returns the folder of the prepared data, and prepares it if no process has yet."""
        reader, path = self.reader(), self.options.path
        code = version_of(kind for part in (self, reader) for kind in type(part).__mro__)
        settings = [code, self.preparation_settings, self.inherited and self.inherited.identity]
        with naming_the_cache():  # Some sources are downloaded into it.
            key = cache_key([settings, reader.versions], reader.files())
        return cached_folder(key, lambda folder: self._prepare(folder, reader), cache_key([code, path]))

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus.open(self.folder)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return {"path": self.options.path, **json.loads((self.folder / _SUMMARY).read_bytes())}

    @property
    def record(self) -> dict[str, Any]:
        record = {name: self.summary[name] for name in ("path", "splits", "carved", "skipped", "fingerprint")}
        return record | labeller_of(self.options)

    @cached_property
    def description(self) -> Described:
        kind: Any = self.spec.description_type
        return TypeAdapter(kind).validate_json((self.folder / _DESCRIPTION).read_bytes())

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.folder) if (self.folder / TOKENIZER_FILE).is_file() else None

    @property
    def trained_on(self) -> Path | None:
        """Returns the file that records what a model and its ancestors train on. Older runs kept none."""
        return None if self.is_generated or self.options.rules == 2 else self.folder / TRAINED_ON_FILE

    @property
    def excludes_seen(self) -> bool:
        """Tells whether the held-out splits leave out what a pretrained model was trained on."""
        return not (self.is_generated or self.options.rules == 2 or self.options.allow_seen)

    def examples(self, rows: np.ndarray) -> Iterator[Example]:
        """Yields these rows as the examples that the reader gave."""
        columns = (self.corpus.stream(column, rows) for column in ("place", "input", "target", "other_references"))
        groups = [""] * len(rows) if self.corpus.groups is None else map(str, self.corpus.groups[rows])
        return (
            Example(place, given, target, group, others)
            for place, given, target, others, group in zip(*columns, groups, strict=True)
        )

    def evaluation_examples(self, rows: np.ndarray) -> list[Example]:
        """Returns the examples that the task's scorer takes for the rows of an evaluation shard."""
        return list(self.examples(rows))

    def examples_of(self, shard: Shard) -> list[Example]:
        return self.evaluation_examples(shard.rows)

    def evaluation_shards(self, split: str, rank: int, ranks: int) -> list[Shard]:
        rows, lengths = self.corpus.splits[split], self.lengths
        if lengths is not None:
            # The longest come first, so that later batches fit in the memory of the first.
            rows = rows[np.argsort(-lengths[rows], kind="stable")]
        return evaluation_shards(rows, _EVALUATION_BATCH, rank, ranks)

    def _write_corpus(self, folder: Path, reader: Any) -> CorpusFacts:
        ancestors = TrainedOn.read(self.inherited.trained_on if self.inherited else None)
        kinds = self.input_type, self.target_type
        return write_corpus(folder, reader, *kinds, self.marks, ancestors, is_running_text=self.is_running_text)

    def _prepare(self, folder: Path, reader: Reader[Options]) -> None:
        logger.info(f"Preparing {self.options.path}")
        if self.inherited and (column := self.inherited.description.reading.get("group_column")):
            reader.reading.settle("group_column", column)
        facts = self._write_corpus(folder, reader)
        corpus = Corpus.open(folder)
        description, details = self.describe(folder, reader, corpus, facts)
        report = reader.report
        if facts.test_in_train:
            report.warn(f"{facts.test_in_train:,} of {len(corpus.splits['test']):,} test examples also occur in train.")
        elif facts.grouped_by and (count := facts.test_in_trained_groups):
            report.warn(
                f"The data's own test split shares a {listing(facts.grouped_by)} with train, in {count:,} examples."
            )
        summary = {
            "splits": {split: len(rows) for split, rows in corpus.splits.items()},
            "carved": facts.carved,
            "layout": [*reader.source.layout, *report.layout],
            "labels": [],
            "columns": report.columns,
            "ignored_columns": [name for name in report.ignored_columns if name not in facts.grouped_by],
            "grouped_by": facts.grouped_by,
            "seen_by_ancestors": facts.seen_by_ancestors,
            **details,
            "test_in_train": facts.test_in_train,
            "skipped": report.skipped,
            "passed_over": len(report.passed_over),
            "passed_over_files": sorted(report.passed_over)[:100],
            "warnings": report.warnings,
            "fingerprint": facts.fingerprint | _vocabulary_fingerprint(folder),
        }
        (folder / _SUMMARY).write_text(json.dumps(summary), encoding="utf-8")
        described = asdict(description) | {"reading": reader.reading.settled}
        (folder / _DESCRIPTION).write_text(json.dumps(described), encoding="utf-8")

    def predict_dataloader(self) -> DataLoader[list[Any]]:
        """Returns a loader of the test split's inputs."""
        inputs: Any = [example.input for example in self.examples(self.corpus.splits["test"])]
        return DataLoader(inputs, batch_size=_EVALUATION_BATCH, collate_fn=list)


def _vocabulary_fingerprint(folder: Path) -> dict[str, str]:
    if not (folder / TOKENIZER_FILE).is_file():
        return {}
    vocabulary = json.loads((folder / TOKENIZER_FILE).read_bytes())["model"]["vocab"]
    return {"vocabulary": hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()[:16]}
