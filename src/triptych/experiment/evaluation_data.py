"""The examples that a trained model is scored on."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from triptych.data.inherited import Inherited
from triptych.data.module import DataModule
from triptych.data.readers.base import Example
from triptych.data.readers.classification import ClassificationReader
from triptych.errors import InputError, require
from triptych.experiment.config import parse_config
from triptych.experiment.config_files import read_config
from triptych.runs.folder import RunFolder
from triptych.runs.predictor import Predictor
from triptych.tasks.table import SINGLE_TASKS

logger = logging.getLogger(__name__)

_KEPT_FOR_NEW_DATA = ("label_separator", "source_lang", "target_lang", "source_column", "target_column")
_KEPT_IF_PRESENT = ("text_column", "image_column", "label_column")


class EvaluationData:
    """A run's own split or, if `overrides` hold --data.path, new data: its test split if it has one, else all."""

    def __init__(
        self, folder: RunFolder, predictor: Predictor, overrides: Sequence[str], own_split: str = "test"
    ) -> None:
        self.own_split = own_split
        self.folder, self.description, self.overrides = folder, (description := predictor.description), overrides
        self.is_new = any(flag.partition("=")[0] == "--data.path" for flag in overrides)
        # Only the data section is parsed, so no class that the stored config names is imported.
        settings = read_config(folder.config) if folder.config.is_file() else {}
        self._stored = settings.get("data", {})
        is_fine_tuned = settings.get("model", {}).get("pretrained")
        self._inherited = Inherited(description, predictor.tokenizer) if is_fine_tuned else None
        self._stored = self._stored.get(description.task, {}) if "tasks" in self._stored else self._stored
        self.facts: dict[str, Any] = {}
        require(
            self.is_new or self._stored, f"{folder.path} is not a run, so it has no data of its own: give --data.path."
        )
        require(self.is_new or not overrides, f"{' '.join(overrides[:1])} is for new data: give --data.path too.")

    def examples(self, *, quietly: bool = False) -> Iterator[Example]:
        if self.is_new:
            yield from self._new_examples(quietly)
            return
        data = self.own
        self.facts = {"path": data.options.path, "split": self.own_split, "skipped": data.summary["skipped"]}
        yield from data.examples(data.corpus.splits[self.own_split])

    @cached_property
    def own(self) -> DataModule[Any]:
        """The data that the run was trained on, checked to be unchanged."""
        require(self._stored, "only a run has training data")
        try:
            data = self._data_module(self._stored, [])
            now = data.summary["fingerprint"]
        except InputError as error:
            raise InputError(f"The run's own data cannot be read. {error}") from error
        then = self.folder.read_results(self.description.task).get("data", {}).get("fingerprint", now)
        require(
            all(now[split] == then[split] for split in ("train", self.own_split)),
            f"{data.options.path} has changed since the run, so its {self.own_split} split is no longer the same. "
            "To score on other data, give --data.path.",
        )
        return data

    def _new_examples(self, quietly: bool) -> Iterator[Example]:
        kept = {name: self._stored[name] for name in _KEPT_FOR_NEW_DATA if name in self._stored}
        if self.description.task == "language_model":
            kept["text_column"] = self._stored.get("text_column")
        reader = self._data_module(kept, self.overrides).reader(self.description)
        if isinstance(reader, ClassificationReader):
            trained = {**self._stored, "text_column": getattr(self.description, "text_columns", None)}
            reader.familiar_columns = {name: trained[name] for name in _KEPT_IF_PRESENT if trained.get(name)}
        parts = reader.source.parts
        require(parts, f"{reader.options.path} has no train, validation or test split.")
        split = next(name for name in ("test", "validation", "train") if name in parts)
        if list(parts) != ["train"] and not quietly:
            logger.info(f"Scoring the {split} split of {reader.options.path}.")
        yield from reader.read(split)
        for warning in [] if quietly else reader.report.warnings:
            logger.warning(warning)
        name = "all" if list(parts) == ["train"] else split
        self.facts = {"path": reader.options.path, "split": name, "skipped": reader.report.skipped}

    def _data_module(self, settings: dict[str, Any], overrides: Sequence[str]) -> DataModule[Any]:
        task = self.description.task
        options = parse_config([{"task": task, "data": settings}], overrides).data
        return SINGLE_TASKS[task].data_type(options, inherited=self._inherited)
