"""The base class of each task's predictor, which joins a network with its preprocessing."""

import inspect
import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from triptych._support.allocator import keep_some_freed_memory
from triptych._support.hardware import full_precision
from triptych._support.plugins import Plugin
from triptych.data.description import Described, Description
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, listing, require
from triptych.models.answers import Answers
from triptych.models.inputs import InputReader
from triptych.models.subjects import Subject
from triptych.nn.config import ModelConfig
from triptych.registry import TaskSpec
from triptych.storage.model_folder import StoredModel, write_model

logger = logging.getLogger(__name__)

BATCH_SIZE = 64
_BATCHES_READ_AHEAD = 16

Result = TypeVar("Result")


Config = TypeVar("Config", bound=ModelConfig)
Network = TypeVar("Network", bound=nn.Module)


class Card(NamedTuple):
    """Holds what a model card says about the task."""

    pipeline_tag: str = "other"
    title: str = "A transformer"
    example: str = '"An input."'


class OnnxGraph(NamedTuple):
    module: nn.Module
    """This module maps one input tensor to probabilities."""
    input_name: str
    example: Tensor
    axes: dict[int, Any]
    """These axes of the input are dynamic."""
    usage: str
    """The model card describes the input with this text, and the output with `gives`."""
    output_name: str = "probabilities"
    gives: str = "`probabilities`: float32 (batch, classes), calibrated, in the order of the labels below"


class Predictor(ABC, Generic[Config, Described, Network]):
    """A model with its preprocessing. Validation, `triptych predict` and `triptych.load` all predict through this."""

    config_type: ClassVar[type[ModelConfig]]
    description_type: ClassVar[type[Description]]
    network_type: ClassVar[type[nn.Module]]
    """The network is built from the config and the description."""
    reader_type: ClassVar[type[InputReader]] = InputReader
    options: ClassVar[tuple[str, ...]] = ()
    """A call accepts these keyword arguments, besides `batch_size`."""
    columns: ClassVar[tuple[str, ...]] = ("prediction",)
    """A table of results has these columns."""
    card: ClassVar[Card] = Card()
    batch_size: ClassVar[int] = BATCH_SIZE
    """A call uses this batch size unless it gives its own."""
    engines: ClassVar[Mapping[str, str]] = {}
    """Maps each export format to the import path of the `OnEngine` class that runs it."""
    modeling: ClassVar[str] = ""
    """Names the module that wraps the network for transformers, where no class of that library fits it."""
    sample: ClassVar[tuple[str, str]] = ("wordnet-definitions/definitions.csv", "text")
    """Names a bundled table and its input column, on which an export is checked if the model has no data of its own."""
    seed = 0
    """The network was built with this seed."""
    family: str | None = None
    trained_on: Path | None = None
    revisions: Mapping[str, str] = {}
    is_published = False
    """`family`, `trained_on`, `revisions` and `is_published` mean the same as in `StoredModel`."""
    name = ""
    """The name of the model's folder, or its id on the Hub."""
    allows_nan = False
    """Only scoring within a run allows NaN, since the run's checkpoints and its study handle that result."""

    def __init__(
        self,
        spec: TaskSpec,
        network: Network,
        config: Config,
        description: Described,
        tokenizer: Tokenizer | None = None,
        temperature: float = 1.0,
    ) -> None:
        self.spec, self.network, self.config, self.description = spec, network, config, description
        self.tokenizer = tokenizer
        self.temperature = temperature
        """Logits are divided by this to give calibrated probabilities."""
        self.warns = True
        """Turns on warnings, as about truncated inputs. Training turns them off, since the data's summary has them."""

    @classmethod
    def may_lack(cls, weight: str, description: Any) -> bool:
        """Tells whether a stored model can do without this weight."""
        return False

    @property
    def task(self) -> str:
        return self.spec.name

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def __call__(self, inputs: Iterable[Any], **options: Any) -> list[dict[str, Any]]:
        """Returns one result for each input, in order. They are the objects that `triptych predict --json` prints."""
        return list(self.stream(inputs, **options))

    def stream(
        self, inputs: Iterable[Any], *, batch_size: int | None = None, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """Yields the same results as a call, but reads only a few batches ahead."""
        self._require_known(options)
        self.check_options(options)
        batch_size = self.batch_size if batch_size is None else batch_size
        for first, chunk in self._chunks(inputs, batch_size):
            yield from self.checked(self.predict_chunk(chunk, first, batch_size, **options))

    def checked(self, outputs: Result) -> Result:
        """Refuses outputs that hold a NaN, since any label or text that is picked from them is arbitrary."""
        if not self.allows_nan and _holds_nan(outputs):
            raise InputError(
                f"{self.name or 'The model'} gives NaN, so it has no answer. Its weights are damaged, or it overflows "
                "on this input: use another copy of it, or a shorter input."
            )
        return outputs

    def check_options(self, options: dict[str, Any], *, shows_scores: bool = True) -> None:
        """Refuses values that this model could not honour, before any input is read."""

    @abstractmethod
    def predict_chunk(self, inputs: list[Any], first: int, batch_size: int) -> list[dict[str, Any]]:
        """Returns the results for a chunk of inputs. `first` is the number of its first input, counted from 1."""

    def result_columns(self, options: dict[str, Any]) -> list[str]:
        return list(self.columns)

    def result_cells(self, result: dict[str, Any]) -> list[Any]:
        """Returns a result as a table's cells, in the order of `result_columns`."""
        return list(result.values())

    def result_line(self, given: str, cells: list[Any], options: dict[str, Any]) -> list[Any]:
        """Picks the cells that plain output shows for the input line `given`."""
        return cells

    def subject(self, item: Any) -> Subject:
        """Prepares one input for the attention views. A task may add keyword options, which `attend` passes on."""
        raise InputError(f"The {self.task} task has no view of attention: give its predictor a `subject` method.")

    def questions(self, items: Sequence[Any], **options: Any) -> list[Subject]:
        """Prepares inputs for patching and the logit lens, which read the last row of the network's output."""
        return [self.subject(item, **options) for item in items]

    @property
    def answers(self) -> Answers | None:
        """Describes the model's answers. With None, they are known by number and share a softmax."""
        return None

    def repeated_tokens(self) -> tuple[Tensor, int] | None:
        """Returns rows that end in a repeated random sequence, and its length. Only language models have them."""
        return None

    def onnx_graph(self) -> OnnxGraph:
        raise InputError("Only the classifiers export to ONNX: export this model without --format.")

    def stored(self, config: ModelConfig | None = None) -> StoredModel:
        """Describes this model for storage, without its weights."""
        parts = self.description, self.tokenizer, self.spec, config or self.config
        return StoredModel(
            *parts,
            None,
            self.temperature,
            self.seed,
            self.family,
            revisions=dict(self.revisions),
            is_published=self.is_published,
            trained_on=self.trained_on,
        )

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes all that prediction needs, with the network's class if that is the user's."""
        config, kind = self.config, type(self.network)
        if kind is not (config.network.find() if config.network.source else self.network_type):
            own = plain_attributes(self.network)
            args = {name: own[name] for name in list(inspect.signature(kind).parameters)[2:] if name in own}
            config = replace(config, network=replace(Plugin.of(kind), args=args))
        if self.warns or config is not self.config:
            self._require_rebuilt_alike(config)
        write_model(Path(folder), replace(self.stored(config), read_weights=self.network.state_dict))

    def _require_rebuilt_alike(self, config: ModelConfig) -> None:
        """Checks that loading would rebuild this network, since it builds from the config and loses later changes."""
        with torch.device("meta"):
            rebuilt = dict(self.spec.build_network(config, self.description).named_modules(remove_duplicate=False))
        for name, part in self.network.named_modules():
            require(
                type(rebuilt.get(name)).__name__ == type(part).__name__,
                f"Loading would not rebuild the network's {name}, a {type(part).__name__}: set it in a subclass's "
                "__init__, and give that as the network.",
            )
            for key, value in plain_attributes(part).items():
                if (lost := vars(rebuilt[name]).get(key)) != value:
                    where = f"{name}.{key}".lstrip(".")
                    logger.warning(f"The network's {where} is {value!r}, and loads as {lost!r}: keep it in a buffer.")

    def _require_known(self, options: dict[str, Any]) -> None:
        for name in options:
            require(name in self.options, f"{name} does not apply to this model, which takes {listing(self.options)}.")

    @staticmethod
    def _chunks(inputs: Iterable[Any], batch_size: int) -> Iterator[tuple[int, list[Any]]]:
        require(not isinstance(inputs, str | bytes | PathLike | Image.Image), "Give a list of inputs, even for one.")
        # Iterating over a table or a dict gives the names of its columns.
        if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
            raise InputError('Give a list of inputs: for a DataFrame, one of its columns or frame.to_dict("records").')
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        size = 1 if batch_size == 1 else batch_size * _BATCHES_READ_AHEAD
        remaining = iter(inputs)
        for first in itertools.count(1, size):
            if not (chunk := list(itertools.islice(remaining, size))):
                return
            yield first, chunk

    def in_batches(
        self,
        encoded: Sequence[Any],
        batch_size: int,
        run: Callable[[list[Any]], Iterable[Result]],
        length: Callable[[Any], int] = len,
    ) -> list[Result]:
        """Runs batches of similar lengths in fp32, and gives the results in the order of `encoded`."""
        order = sorted(range(len(encoded)), key=lambda i: -length(encoded[i]))
        results: dict[int, Result] = {}
        if self.device.type == "cpu":
            keep_some_freed_memory()
        with torch.no_grad(), full_precision(self.device):
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                found = run([encoded[i] for i in batch])
                # A whole tensor is checked at once, since each check waits for the device.
                found = self.checked(found if isinstance(found, Tensor) else list(found))
                results.update(zip(batch, found, strict=True))
        return [results[i] for i in range(len(encoded))]


def _holds_nan(value: object) -> bool:
    """Looks for NaN, and in tensors also for +inf, which a softmax turns into NaN. -inf is allowed, as in a mask."""
    if isinstance(value, Tensor):
        return value.is_floating_point() and not (value < math.inf).all()
    if isinstance(value, np.ndarray | np.floating):
        return value.dtype.kind == "f" and bool(np.isnan(value).any())
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isnan(value)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Returns a module's public numbers, strings and flags, which no state dict holds."""
    plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str)}
    return {key: value for key, value in plain.items() if not key.startswith("_") and key != "training"}


def ranked_columns(pair: Sequence[str], ranks: int, first: int = 2) -> list[str]:
    return [f"{name}_{rank}" for rank in range(first, ranks + 1) for name in pair]


def ranked_cells(entries: Iterable[dict[str, Any]]) -> list[Any]:
    """Flattens ranked entries into cells. Each entry starts with an answer and its score."""
    pairs = (list(entry.values())[:2] for entry in entries)
    return [cell for answer, number in pairs for cell in (answer, number if number is None else round(number, 6))]
