"""Writes an ONNX graph in fp32 or int8, and runs one on ONNX Runtime."""

import logging
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from triptych.core import Mixer
from triptych.core.mixers import name_of
from triptych.errors import InputError
from triptych.models.engines import import_engine
from triptych.models.predictor import BATCH_SIZE, OnnxGraph

GRAPH_FILE = "model.onnx"
_ROWS_FOR_A_WORKER = 16


def write_onnx(graph: OnnxGraph, path: Path, *, more_outputs: Sequence[str] = (), int8: bool = False) -> None:
    for part in graph.module.modules():
        if isinstance(part, Mixer) and not part.exports:
            raise InputError(f"The mixer {name_of(type(part))} has no ONNX graph: export without --format onnx.")
    for name in ("onnx", "onnxscript"):
        import_engine("onnx", name)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph.module.eval(),
            (graph.example,),
            input_names=[graph.input_name],
            output_names=[graph.output_name, *more_outputs],
            dynamic_shapes=(graph.axes,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, which would reveal local file paths.
    if int8:
        _write_quantised(program.model_proto, path)
    else:
        program.save(path)


def _write_quantised(model: Any, path: Path) -> None:
    """Writes the graph with the blocks' matrices in int8. The head uses another operator, and stays in fp32."""
    quantization = _runtime("onnxruntime.quantization")
    del model.graph.value_info[:]  # The quantiser infers shapes anew, and refuses those that it names otherwise.
    # The quantiser logs advice on the root logger, which would gain a permanent handler if it had none.
    logging.root.addHandler(silent := logging.NullHandler())
    try:
        # Without VNNI, a CPU sums pairs of 8-bit products in 16 bits, which weights of 7 bits cannot overflow.
        quantization.quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.root.removeHandler(silent)


class Session:
    """Runs a graph on ONNX Runtime. Parts of a batch run in parallel, which is faster than all threads on all of it."""

    def __init__(self, path: Path) -> None:
        runtime, threads = _runtime("onnxruntime"), torch.get_num_threads()
        self._workers, options = min(threads, BATCH_SIZE // _ROWS_FOR_A_WORKER), runtime.SessionOptions()
        options.intra_op_num_threads = threads // self._workers
        self._session = runtime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Tensor, output: str) -> Tensor:
        def run(part: Tensor) -> Tensor:
            return torch.from_numpy(self._session.run([output], {self._session.get_inputs()[0].name: part.numpy()})[0])

        with ThreadPoolExecutor(self._workers) as workers:
            return torch.cat(list(workers.map(run, inputs.split(_ROWS_FOR_A_WORKER))))


def _runtime(module: str) -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It would report to Microsoft once it is imported.
    return import_engine("onnx", module)
