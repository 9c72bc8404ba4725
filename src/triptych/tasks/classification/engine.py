"""A classifier in int8, on ONNX Runtime."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triptych.errors import require
from triptych.export.onnx import GRAPH_FILE, Session, write_onnx
from triptych.models.engines import OnEngine
from triptych.models.predictor import BATCH_SIZE, OnnxGraph
from triptych.storage.model_folder import StoredModel
from triptych.tasks.classification.predictor import Classifier

_HEAD_FILE = "head.onnx"
"""A long document's windows are averaged before the head, so that is also a graph of its own."""


class EngineClassifier(OnEngine, Classifier[Any, Any]):
    engine = "onnx"
    files = (GRAPH_FILE, _HEAD_FILE)
    compared = "labels"

    def __init__(self, model: StoredModel, folder: Path) -> None:
        super().__init__(model, folder)
        self._encoder, self._head = (Session(folder / name) for name in self.files)

    @classmethod
    def convert(cls, original: Classifier[Any, Any], folder: Path, *, int8: bool) -> str:
        require(
            not original.has_own_forward,
            "--int8 needs a network's features and head apart, and model.network has its own forward: leave it out.",
        )
        original.checked(original.network.state_dict())  # The quantiser would crash on a NaN.
        graph: Any = original.onnx_graph()
        graph.module.gives_features = True
        features = graph.module(graph.example)[1].detach()
        head = OnnxGraph(original.network.head, "features", features, {0: torch.export.Dim("batch")}, "", "logits")
        write_onnx(graph, folder / GRAPH_FILE, more_outputs=["features"], int8=int8)
        write_onnx(head, folder / _HEAD_FILE)
        return f"`{GRAPH_FILE}` is in int8. It takes {graph.usage}. It gives {graph.gives}, and then `features`."

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs  # The ONNX graph normalises its own inputs.

    def require_part(self, name: str) -> None:
        if name != "features":
            super().require_part(name)

    def features(self, encoded: Sequence[Any], batch_size: int = BATCH_SIZE, **options: Any) -> Tensor:
        through = partial(self._encoder, output="features")
        return super().features(encoded, batch_size, through=through, **options)  # type: ignore[safe-super]

    def logits(self, encoded: Sequence[Any], batch_size: int = BATCH_SIZE, **options: Any) -> Tensor:
        return self.checked(self._head(self.features(encoded, batch_size, **options), "logits"))
