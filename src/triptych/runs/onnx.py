"""The classifiers as ONNX graphs, from token ids or pixels to calibrated probabilities."""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from triptych.errors import require
from triptych.runs.classifier import Classifier
from triptych.runs.predictor import Predictor
from triptych.scoring.decisions import probabilities


class _Graph(nn.Module):
    def __init__(self, predictor: Any) -> None:
        super().__init__()
        self.network, self.description, self.temperature = (
            predictor.network,
            predictor.description,
            predictor.temperature,
        )

    def forward(self, inputs: Tensor) -> Tensor:
        if self.description.task == "images":
            inputs = self.description.image.normalise(inputs)
        return probabilities(self.network(inputs) / self.temperature, self.description.classes.multilabel)


def require_onnx(predictor: Predictor) -> None:
    require(
        isinstance(predictor, Classifier) and predictor.classes,
        "Only the classifiers export to ONNX: export this model without --format.",
    )
    require(
        all(map(importlib.util.find_spec, ("onnx", "onnxscript"))),
        "--format onnx needs the onnx extra: in Triptych's folder, run pip install -e '.[onnx]'.",
    )


def write_onnx(predictor: Predictor, path: Path) -> None:
    description, batch = predictor.description, torch.export.Dim("batch")
    if description.task == "images":
        image = description.image
        name, example = "pixels", torch.zeros(3, image.channels, image.size, image.size, dtype=torch.uint8)
        axes = {0: batch}
    else:
        name, example = "tokens", torch.full((3, 2), 5)
        axes = {0: batch, 1: torch.export.Dim("length", max=description.max_length)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Graph(predictor).eval(),
            (example,),
            input_names=[name],
            output_names=["probabilities"],
            dynamic_shapes=(axes,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which hold the exporter's file paths.
    program.save(path)
