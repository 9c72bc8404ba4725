"""`data.labelled_by`: a trained classifier, whose answers stand in for the labels that the data lacks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from triptych.errors import InputError, UntrustedCodeError, require
from triptych.models.loading import load_predictor, open_model
from triptych.storage.model_folder import StoredModel
from triptych.tasks.classification.classes import Classes, Label, decide, probabilities
from triptych.training.lora import digest_of


class Labeller:
    def __init__(self, name: str, task: str) -> None:
        self.name, self.task = name, task

    @cached_property
    def _stored(self) -> StoredModel:
        try:
            stored = open_model(self.name, self.task)
        except UntrustedCodeError as error:
            raise InputError(
                f"data.labelled_by: {self.name} has code of its own, which reading data never runs. Save its answers "
                "with `triptych predict`, and give them as --data.path."
            ) from error
        require(stored.description.classes, f"data.labelled_by: {self.name} has no classification head.")
        return stored

    @cached_property
    def _predictor(self) -> Any:
        predictor = load_predictor(self.name, task=self.task)
        predictor.warns = False
        return predictor

    @property
    def classes(self) -> Classes:
        return self._stored.description.classes

    @property
    def version(self) -> str:
        """It changes whenever the answers may."""
        assert self._stored.read_weights is not None
        return repr((digest_of(self._stored.read_weights()), self._stored.config, self._stored.description))

    def require_inputs(self, place: str, *, are_pairs: bool) -> None:
        description = self._stored.description
        if getattr(description, "pair_column", None):
            columns = "a table, with --data.text_column and --data.pair_column"
            require(are_pairs, f"{place} holds single texts, and {self.name} reads pairs: give {columns}.")
        else:
            may_pair = getattr(description, "may_read_pairs", False)
            require(may_pair or not are_pairs, f"{place} holds pairs, and {self.name} reads single texts.")

    def encode(self, item: Any) -> Any:
        return self._predictor.encode([item])[0]

    def probabilities(self, inputs: list[Any], classes: Classes) -> Tensor:
        """Gives its calibrated (inputs, classes) probabilities, over these of its classes."""
        predictor, places = self._predictor, {key: place for place, key in enumerate(self.classes.keys)}
        logits = predictor.logits(predictor.encode(inputs))[:, [places[key] for key in classes.keys]]
        return probabilities(logits.float() / predictor.temperature, classes.multilabel)

    def labels(self, encoded: Sequence[Any]) -> list[list[Label]]:
        logits, classes = self._predictor.logits(encoded), self.classes
        if classes.scale:
            return classes.values(logits.double()).tolist()
        chosen = decide(logits, classes.multilabel)
        return [[classes.labels[place] for place in row.nonzero()[:, 0].tolist()] for row in chosen]
