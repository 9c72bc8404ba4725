"""The examples that a trained model is scored on, and the --data.* options that say how."""

import copy
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from triptych._support.seeds import seeded_rng
from triptych.data.description import Preprocessing
from triptych.data.groups import Groups
from triptych.data.module import DataModule
from triptych.data.options import having_role, labeller_of
from triptych.data.reader import Example
from triptych.data.summary import agreement_warning
from triptych.data.trained_on import TRAINED_ON_FILE, TrainedOn
from triptych.errors import InputError, require
from triptych.evaluation.scorer import Model
from triptych.models.predictor import Predictor
from triptych.registry import code_in
from triptych.runs.leaks import judge_leaks
from triptych.runs.own_data import OwnData
from triptych.runs.rewiring import rewired, split_flags
from triptych.storage.run_folder import RunFolder
from triptych.testing import network_leaks

logger = logging.getLogger(__name__)


class EvaluationData:
    """A run's own split or, if `overrides` hold --data.path, new data: its test split if it has one, else all."""

    def __init__(
        self, folder: RunFolder, predictor: Predictor, overrides: Sequence[str], own_split: str = "test"
    ) -> None:
        self.own_split, self.spec = own_split, predictor.spec
        for_core, overrides = split_flags(overrides)
        self.folder, self.description, self.overrides = folder, (description := predictor.description), overrides
        self.given = {match[1] for flag in overrides if (match := re.match(r"--data\.([^=+]+)", flag))}
        self.is_new = "path" in self.given
        self._run = OwnData(folder, self.spec, Preprocessing(description, predictor.tokenizer))
        self._stored, self.model_settings = self._run.settings, self._run.model_settings
        self.added_metrics = self.model_settings.get(predictor.task, self.model_settings).get("metrics")
        self.pretrained = self._run.pretrained
        self.groups: np.ndarray | None = None
        """Once the examples are scored: a number for each, which the members of a group share."""
        if not self.is_new and not self._stored:
            raise InputError(f"{folder.path} is not a run, so it has no data of its own: give --data.path.")
        self._role = partial(having_role, self.spec.options_type)
        kept = {name: value for name, value in self._stored.items() if name in self._role("kept")}
        self._options = self._run.options(kept, overrides) if overrides else None
        for name in sorted(self.given - self._role("model")):
            require(
                name in self._role("source", "table", "draw", "kept"),
                f"--data.{name} is a setting of training, and cannot change how a trained model is scored: drop it.",
            )
            require(self.is_new, f"--data.{name} is for new data: give --data.path too.")
        changes = {name: getattr(self._options, name) for name in self.given & self._role("model")}
        self.predictor = with_description(predictor, {name: new for name, new in changes.items() if new is not None})
        """The model, with the options that change how it reads."""
        self.unchanged = self.predictor
        """The same without any `model.core` settings, which `changes` holds."""
        self.changes: dict[str, Any] = {}
        if for_core:
            self.predictor, self.changes = rewired(self.predictor, str(folder.path), for_core)
        self.facts: dict[str, Any] = {}
        if predictor.tokenizer:
            self.facts["max_length"] = self.predictor.description.max_length

    def examples(self, *, quietly: bool = False) -> Iterator[Example]:
        if self.is_new:
            yield from self._new_examples(quietly)
            return
        try:
            data = self.own
        except InputError as error:
            raise InputError(f"{error} To score on other data, give --data.path.") from error
        self.facts |= {"path": data.options.path, "split": self.own_split, "skipped": data.summary["skipped"]}
        self.facts |= labeller_of(data.options)
        if "labelled_by" in self.facts and not quietly:
            logger.warning(agreement_warning(self.facts["labelled_by"]))
        yield from data.examples(data.corpus.splits[self.own_split])

    def counting_overlap(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yields the examples, and then says how many of them the run was trained on, also under `overlap`."""
        training, unknown, overlap, count = None, "", 0, 0
        for count, example in enumerate(examples, 1):
            if count == 1:  # Not before, so that a fault in the examples is reported at once.
                try:
                    training = TrainedOn.read(self.own.folder / TRAINED_ON_FILE)
                except (InputError, OSError) as error:
                    unknown = str(error)
            overlap += training is not None and self._is_among(example, training)
            yield example
        self.facts["overlap"] = None if unknown else overlap
        if unknown:
            logger.warning(f"The overlap with the model's training examples is unknown. {unknown}")
        elif training and overlap:
            unit = "passages" if self.own.is_running_text else "examples"
            logger.warning(
                f"{overlap:,} of these {count:,} {unit} also occur in the run's training split, "
                "so the scores are not those of unseen data."
            )

    def _is_among(self, example: Example, training: TrainedOn) -> bool:
        (marks,) = self.own.marks([example])
        is_copy = training.holds(np.array(marks, np.uint64)).any()
        return bool(is_copy or (self.own.is_running_text and training.holds_part_of([example.input]).any()))

    def noting_groups(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yields the examples, and then sets `groups`."""
        groups, classes = Groups(), getattr(self.description, "classes", None)
        for example in examples:
            groups.add(example, has_classes=bool(classes and not classes.scale))
            yield example
        groups.settle()
        self.groups = groups.numbers()
        if self.groups is not None:
            self.facts["groups"] = int(self.groups.max()) + 1

    @cached_property
    def own(self) -> DataModule[Any, Any]:
        """The data that the run was trained on, wherever it is now, checked to be unchanged."""
        return self._run.find("train") if self.is_new else self._run.find("train", self.own_split)

    def _new_examples(self, quietly: bool) -> Iterator[Example]:
        reader = self._run.build(self._options).reader(self.description)
        trained = {name: self._stored[name] for name in self._role("column") if self._stored.get(name)}
        reader.reading.settled |= self.description.reading
        reader.familiar_columns = trained | reader.familiar_columns
        parts, path = reader.source.parts, reader.options.path
        require(parts, f"{path} has no train, validation or test split.")
        marked = reader.find_marked_splits() if "train" in parts and "test" not in parts else []
        splits = [*parts, *marked]
        split = next(name for name in ("test", "validation", "train") if name in splits)
        reader.options = self._with_limit(reader.options, split)
        if splits != ["train"] and not quietly:
            logger.info(f"Scoring the {split} split of {path}.")
        for_tables = min(self.given & self._role("table"), default=None)
        for example in reader.read(split) if split in parts else reader.read_marked(split):
            require(reader.report.columns or not for_tables, f"--data.{for_tables} needs a table, and {path} is none.")
            yield example
        is_regressor = getattr(getattr(self.description, "classes", None), "scale", None)
        require(is_regressor or "decimal" not in self.given, "--data.decimal is for a model that predicts a number.")
        if "group_column" in self.given and reader.options.group_column and "group" not in reader.report.columns:
            raise InputError(f"{path} has no column {reader.options.group_column!r}: see --data.group_column.")
        if not quietly:
            logger.info(f"Layout: {', '.join([*reader.source.layout, *reader.report.layout])}.")
            for warning in reader.report.warnings:
                logger.warning(warning)
        name = "all" if splits == ["train"] else split
        self.facts |= {"path": path, "split": name, "skipped": reader.report.skipped} | labeller_of(reader.options)

    def _with_limit(self, options: Any, split: str) -> Any:
        """Data without splits is read as train and scored as test, so either limit applies to it."""
        limits = sorted(name for name in ("max_train", "max_test") if getattr(options, name))
        for name in limits:
            require(
                split == "train" or name == f"max_{split}",
                f"--data.{name} does not apply to the {split} split of {options.path}, which is being scored.",
            )
        require(len(limits) < 2, "--data.max_train and --data.max_test limit the same examples: give only one of them.")
        if not limits and "split_seed" in self.given:
            raise InputError("--data.split_seed seeds the draw of --data.max_test: give both.")
        return replace(options, max_train=options.max_train or options.max_test)


@torch.inference_mode(False)  # A run's test calls this, and the leak test needs weights that take gradients.
def with_description(predictor: Model, changes: dict[str, Any], option: str = "--data.max_length") -> Model:
    """Gives a predictor with the same weights, under a description with these changes. `option` sets its length."""
    if not changes:
        return predictor
    config, trained, adjusted = predictor.config, predictor.description.longest, copy.copy(predictor)
    description = replace(predictor.description, **changes)
    if description.control.frame_documents and not description.room >= 1:
        raise InputError(f"{option} leaves no room between the start and end tokens.")
    if description.max_length > trained:
        require(
            config.core.positions != "learned",
            f"{option} is {description.max_length:,}, but this model has learned positions "
            f"(model.core.positions) for only {trained:,} tokens: choose at most that.",
        )
        weights = predictor.network.state_dict()
        with seeded_rng(predictor.seed):
            network = predictor.spec.build_network(config, description)
        network.load_state_dict(weights)
        adjusted.network = network.to(predictor.device).eval()
    if description.max_length > predictor.description.max_length and code_in({"model": asdict(config)}):
        leaks = network_leaks(adjusted.network, description.max_length, predictor.device)
        judge_leaks([f"at this length, {leak}" for leak in leaks], config.core)
    adjusted.description = description
    return adjusted
