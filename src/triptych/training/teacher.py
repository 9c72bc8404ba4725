"""`model.teacher`: a trained model whose outputs, or whose mixers' outputs, are the targets of training."""

import json
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.data.module import DataModule
from triptych.data.tokenizer import Tokenizer
from triptych.data.trained_on import TrainedOn
from triptych.errors import InputError, require
from triptych.models.loading import load_predictor, open_model
from triptych.nn.token_divergence import summed_token_divergence
from triptych.nn.token_loss import features_alone, summed_token_loss
from triptych.storage.model_folder import StoredModel
from triptych.training.layer_targets import layer_error, trained_mixers
from triptych.training.lora import digest_of


class Teacher:
    """It is no part of the module, so it is not trained, saved, sharded or counted. A task adds `output_loss`."""

    has_features: ClassVar[bool] = False
    """Whether its `output_loss` also serves `teacher_target: features`."""

    def __init__(self, name: str, task: str) -> None:
        self.name, self.task = name, task
        self.trusts_code = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @cached_property
    def stored(self) -> StoredModel:
        return open_model(self.name, self.task, trust_code=self.trusts_code)

    @cached_property
    def network(self) -> nn.Module:
        predictor = load_predictor(self.name, "cpu", task=self.task, trust_code=self.trusts_code)
        return predictor.network.requires_grad_(False)

    def check(self, module: Any, data: Any) -> None:
        """Refuses a teacher that reads or answers otherwise than the module, or that knows its held-out examples."""
        theirs = self.stored
        is_served = self.has_features or module.config.teacher_target != "features"
        require(is_served, "model.teacher_target features is for document and image classifiers.")
        require(
            _vocabulary(theirs.tokenizer) == _vocabulary(module.tokenizer),
            f"model.teacher: {self.name} has other tokens. Start from it with --model.pretrained, or prepare the data "
            "as it was prepared. A language model can also take its tokenizer.json, as --data.tokenizer.",
        )
        require(
            theirs.tokenizer or theirs.description.identity == module.description.identity,
            f"model.teacher: {self.name} was trained on another kind of input.",
        )
        if theirs.tokenizer and theirs.config.core.positions == "learned":
            longest = theirs.description.longest
            require(module.description.max_length <= longest, f"model.teacher reads at most {longest} tokens.")
        if module.config.teacher_target == "layers":
            own, other = module.config.core, theirs.config.core
            is_alike = (own.width, own.layers) == (other.width, other.layers)
            require(is_alike, f"model.teacher_target layers needs the width and depth of {self.name}.")
            require(trained_mixers(module.network), "model.teacher_target is layers, and no mixer is trained.")
        if theirs.trained_on and isinstance(data, DataModule) and not data.options.allow_seen:
            self._require_unseen(TrainedOn.read(theirs.trained_on), data)

    def _require_unseen(self, record: TrainedOn, data: DataModule[Any, Any]) -> None:
        """The student would learn those answers from the teacher. Text that is also in train is no further leak."""
        own = TrainedOn.read(data.trained_on)
        record = TrainedOn([record.marks[~own.holds(record.marks)]])
        for split in ("validation", "test") if record else ():
            examples = list(data.examples(data.corpus.splits[split]))
            if data.is_running_text:
                seen = int(record.holds_part_of(example.input for example in examples).sum())
            else:
                seen = sum(any(record.holds(np.array(marks, np.uint64))) for marks in data.marks(examples))
            require(
                not seen,
                f"model.teacher was trained on {seen:,} of the {split} examples. Split the data as for {self.name} or, "
                "to score on them all the same, set --data.allow_seen true.",
            )

    def require_unchanged(self, module: Any) -> None:
        """A resumed run must find the teacher that it began with."""
        assert self.stored.read_weights is not None
        facts = {"sha256": digest_of(self.stored.read_weights())}
        earlier = module.start.facts.setdefault("teacher", facts)
        require(earlier == facts, f"model.teacher: {self.name} has changed since this run began.")

    def loss(self, module: Any, batch: Batch) -> Tensor:
        """Gives the batch's summed loss, in place of the task's own."""
        self.network.to(module.device, module.dtype)
        if module.config.teacher_target == "layers":
            error = layer_error(module.network, self.network, lambda: self.run(module, batch))
            return error * module.loss_terms(batch)
        return self.output_loss(module, batch)

    def run(self, module: Any, batch: Batch) -> Tensor:
        with torch.no_grad():
            return self.network(*(batch[key] for key in module.batch_keys[:-1]))

    def output_loss(self, module: Any, batch: Batch) -> Tensor:
        """Weighs the distance from the teacher's outputs by `teacher_weight`, and the task's loss by the rest."""
        raise InputError(f"The {self.task} task takes no model.teacher: give its module a `teacher_type`.")


class TokenTeacher(Teacher):
    """Teaches the distribution of each next token. The module names its `ignored_target`."""

    def run(self, module: Any, batch: Batch, head: Any = features_alone) -> Any:
        with torch.no_grad():
            return self.network(*(batch[key] for key in module.batch_keys[:-1]), head)

    def output_loss(self, module: Any, batch: Batch) -> Tensor:
        config, ignored = module.config, module.ignored_target
        *inputs, targets = (batch[key] for key in module.batch_keys)
        theirs, weight = self.run(module, batch, lambda *both: both), config.teacher_weight

        def head(features: Tensor, table: Tensor) -> Tensor:
            is_counted = targets != ignored
            loss = weight * summed_token_divergence(features, table, theirs, is_counted, config.teacher_temperature)
            if weight == 1:
                return loss
            own = summed_token_loss(features, table, targets=targets, ignored=ignored, smoothing=config.label_smoothing)
            return loss + (1 - weight) * own

        return module(*inputs, head)


def _vocabulary(tokenizer: Tokenizer | None) -> object:
    if tokenizer is None:
        return None
    content = json.loads(tokenizer.to_json())
    return len(tokenizer), content["model"].get("vocab") if "model" in content else content
