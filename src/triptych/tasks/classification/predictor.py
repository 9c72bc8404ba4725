from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from triptych._support.hardware import full_precision
from triptych.errors import require
from triptych.models.answers import Answers
from triptych.models.predictor import BATCH_SIZE, OnnxGraph, Predictor, ranked_cells, ranked_columns
from triptych.models.subjects import Labels, Subject, Wording, leading_logit
from triptych.nn.config import ModelConfig
from triptych.tasks.classification.classes import Classes, ClassifierDescription, decide, label_key, probabilities

Config = TypeVar("Config", bound=ModelConfig)
Described = TypeVar("Described", bound=ClassifierDescription)


class Classifier(Predictor[Config, Described, Any]):
    """What document and image prediction share: labels, calibrated probabilities and embeddings."""

    columns = ("prediction", "probability")
    engines: ClassVar[Mapping[str, str]] = {"onnx": "triptych.tasks.classification.engine.EngineClassifier"}

    @classmethod
    def may_lack(cls, weight: str, description: ClassifierDescription) -> bool:
        """A published model that has no classes has no head either."""
        return weight.startswith("head.") and not description.classes

    @property
    def classes(self) -> Classes:
        return self.description.classes

    @abstractmethod
    def encode(self, inputs: list[Any], first: int = 1) -> list[Any]:
        """Converts each input to what the network needs. A blank input becomes empty."""

    @abstractmethod
    def features(self, encoded: Sequence[Any], batch_size: int = BATCH_SIZE, *, through: Any = None) -> Tensor:
        """Gives the network's (inputs, width) features on the model's device, or else the output of `through`."""

    def prepare(self, inputs: Tensor) -> Tensor:
        """Converts a batch, as an ONNX graph takes it, to the network's input."""
        return inputs

    @property
    def has_own_forward(self) -> bool:
        return type(self.network).forward is not self.network_type.forward

    def require_head(self) -> None:
        require(
            self.classes,
            "This model has no classification head. Give it one by training on your classes, with --model.pretrained.",
        )

    def require_part(self, name: str) -> None:
        """Refuses a network that lacks this attribute. A user's network may have nothing but `forward`."""
        require(
            hasattr(self.network, name), f"This needs the network's `{name}`: subclass {self.network_type.__name__}."
        )

    def logits(self, encoded: Sequence[Any], batch_size: int = BATCH_SIZE, **options: Any) -> Tensor:
        """Gives uncalibrated (inputs, classes) logits on the CPU."""
        self.require_head()
        with torch.no_grad(), full_precision(self.device):
            if self.has_own_forward:  # Training called the user's `forward`, so prediction must too.
                return self.features(encoded, batch_size, through=self.network, **options).cpu()
            return self.checked(self.network.head(self.features(encoded, batch_size, **options)).cpu())

    def embed(self, inputs: Iterable[Any], *, batch_size: int = BATCH_SIZE, **options: Any) -> Tensor:
        """Returns the (inputs, width) vectors that the classification head is given."""
        self._require_known(options)
        for name in options:
            require(name not in ("top_k", "skip_bad"), f"{name} is for predictions, and does not apply to embed.")
        self.require_part("features")
        parts = [
            self.features(self.encode(chunk, first), batch_size, **options).cpu()
            for first, chunk in self._chunks(inputs, batch_size)
        ]
        return torch.cat(parts) if parts else torch.empty(0, self.config.core.width)

    def describe(self, logits: Tensor, top_k: int | None = None) -> list[dict[str, Any]]:
        """Gives the result for each row of logits."""
        if self.classes.scale:
            return [{"value": value} for value in self.classes.values(logits[:, 0].double()).tolist()]
        require(top_k is None or top_k >= 1, f"top_k must be at least 1, not {top_k}.")
        multilabel, labels = self.classes.multilabel, self.classes.labels
        chosen_counts = decide(logits, multilabel).sum(1).tolist()
        order = logits.argsort(dim=1, descending=True, stable=True)[:, : max(top_k or 0, *chosen_counts)]
        calibrated = probabilities(logits / self.temperature, multilabel).gather(1, order)
        results = []
        for count, indices, values in zip(chosen_counts, order.tolist(), calibrated.tolist(), strict=True):
            ranked = [{"label": labels[i], "probability": p} for i, p in zip(indices, values, strict=True)]
            result: dict[str, Any] = (
                {"labels": [labels[i] for i in indices[:count]], "probabilities": values[:count]}
                if multilabel
                else {**ranked[0]}
            )
            results.append(result | ({"top_k": ranked[:top_k]} if top_k else {}))
        return results

    def check_options(self, options: dict[str, Any], *, shows_scores: bool = True) -> None:
        require(
            not (self.classes.scale and options.get("top_k")), "top_k is for classes, and this model gives a number."
        )

    def predict_chunk(
        self, inputs: list[Any], first: int, batch_size: int, *, top_k: int | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        encoded = self.encode(inputs, first)
        results = self.describe(self.logits(encoded, batch_size, **options), top_k)
        # A blank input keeps its place, but gets no label.
        return [
            result if len(item) else {key: [] if isinstance(value, list) else None for key, value in result.items()}
            for item, result in zip(encoded, results, strict=True)
        ]

    def result_columns(self, options: dict[str, Any]) -> list[str]:
        self.require_head()
        if self.classes.scale:
            return ["prediction"]
        ranks = min(options.get("top_k", 0), len(self.classes))
        if self.classes.multilabel:
            return ["predictions", "probabilities", *ranked_columns(self.columns, ranks, first=1)]
        return [*self.columns, *ranked_columns(self.columns, ranks)]

    def result_cells(self, result: dict[str, Any]) -> list[Any]:
        if self.classes.scale:
            return [None if result["value"] is None else float(self.classes.shown(result["value"]))]
        if not self.classes.multilabel:
            return ranked_cells(result.get("top_k") or [result])
        labels, values = map(label_key, result["labels"]), (f"{value:.4f}" for value in result["probabilities"])
        return ["; ".join(labels), "; ".join(values), *ranked_cells(result.get("top_k", []))]

    def result_line(self, given: str, cells: list[Any], options: dict[str, Any]) -> list[Any]:
        return [self.classes.shown(cells[0])] if self.classes.scale and cells[0] is not None else cells

    @property
    def answers(self) -> Answers:
        self.require_head()
        classes = self.classes
        if classes.scale:
            return Answers.among(classes.keys, values=classes.values, compete=False, unit="value")

        def calibrated(logits: Tensor) -> Tensor:
            return probabilities(logits / self.temperature, classes.multilabel)

        return Answers.among(classes.keys, values=calibrated, compete=not classes.multilabel)

    def _subject(
        self, item: Any, inputs: Tensor, labels: Labels, readout: Tensor, without: Callable[[list[Tensor]], Tensor]
    ) -> Subject:
        """Builds what inspection needs. `without` gives the network's inputs with each mask's tokens removed."""
        multilabel = self.classes.multilabel

        def predict() -> str:
            if not self.classes:
                return ""
            (result,) = self([item])
            if self.classes.scale:
                return self.classes.shown(result["value"])
            found = zip(*result.values(), strict=True) if multilabel else [tuple(result.values())]
            return ", ".join(f"{label} ({probability:.1%})" for label, probability in found) or "no label"

        @torch.no_grad()
        @full_precision(self.device)
        def probabilities_without(masks: list[Tensor]) -> Tensor:
            self.require_head()
            logits = self.checked(self.network(without(masks).to(self.device)).cpu())
            return probabilities(logits / self.temperature, multilabel)

        explained = (
            None if not self.classes else torch.Tensor.max if multilabel or self.classes.scale else leading_logit
        )
        subject = Subject(
            (inputs,), {"encoder": (labels, labels)}, predict, readout, wording=Wording(shades_input=True)
        )
        return replace(subject, explained=explained, without=None if self.classes.scale else probabilities_without)

    def _calibrated(self) -> nn.Module:
        """Wraps the network for ONNX, so that it gives calibrated probabilities or a regressor's values."""
        self.require_head()
        network, temperature, classes, prepare = self.network, self.temperature, self.classes, self.prepare

        def finish(outputs: Tensor) -> Tensor:
            return (
                classes.values(outputs) if classes.scale else probabilities(outputs / temperature, classes.multilabel)
            )

        class Calibrated(nn.Module):
            gives_features = False

            def __init__(self) -> None:
                super().__init__()
                self.network = network

            def forward(self, inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
                if not self.gives_features:
                    return finish(self.network(prepare(inputs)))
                features = self.network.features(prepare(inputs))
                return finish(self.network.head(features)), features

        return Calibrated()

    def _graph(self, graph: OnnxGraph) -> OnnxGraph:
        gives = "`values`: float32 (batch, 1), in the target's own units"
        return graph._replace(output_name="values", gives=gives) if self.classes.scale else graph
