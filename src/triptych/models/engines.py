"""Predictors that another library runs. They read inputs and give results as usual, but have no torch network."""

import importlib
import importlib.util
import statistics
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch

from triptych._support.plugins import Plugin
from triptych.errors import InputError, require
from triptych.models.predictor import Predictor
from triptych.storage.checksums import require_file
from triptych.storage.model_folder import StoredModel

_FEWEST_INPUTS = 20
TITLES = {"ctranslate2": "CTranslate2", "onnx": "ONNX Runtime"}
"""Maps each export format, which is also the name of its pip extra, to its library's name."""
COMPARED = 256
"""An export is compared with the original on at most this many results."""


class OnEngine(Predictor[Any, Any, Any]):
    """The base class of predictors that run on another library. A task's predictor lists its own in `engines`."""

    engine: ClassVar[str]
    files: ClassVar[Sequence[str]]
    """The model's folder must hold these files."""
    compared: ClassVar[str]
    """Messages use this plural noun for what `answers_to_compare` returns."""
    least_agreement: ClassVar[float] = 0.8
    """Below this share of equal results, the export warns."""

    def __init__(self, model: StoredModel, folder: Path) -> None:
        self.spec, self.config, self.description = model.spec, model.config, model.description
        self.tokenizer, self.temperature, self.warns = model.tokenizer, model.temperature, True
        self.folder = folder
        for name in self.files:
            require_file(folder, name)

    @classmethod
    @abstractmethod
    def convert(cls, original: Any, folder: Path, *, int8: bool) -> str:
        """Writes the engine's files, or refuses a setting that it lacks. Returns a paragraph for the model card."""

    @staticmethod
    def answers_to_compare(model: Any, inputs: Sequence[Any]) -> list[Any]:
        """Returns the answers that the original or the export gives to `inputs`. Blank inputs are left out."""
        # A result starts with its answer and its score, or is a regressor's one value.
        leading = (model.result_cells(result)[:2] for result in model(list(inputs)))
        return [cells[0] for cells in leading if cells[-1] is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a call that reopens the folder, since neither this class nor an engine can be pickled."""
        return open_on_engine, (replace(self.stored(), engine=self.engine), self.folder)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def network(self) -> NoReturn:  # type: ignore[override]
        refuse_without_network(self.name or "This model", self.engine)


class _NoNetwork(InputError, AttributeError):
    pass


def refuse_without_network(name: str, engine: str) -> NoReturn:
    raise _NoNetwork(
        f"{name} runs on {TITLES[engine]}, and has no torch network to look into, train, or change in its settings or "
        "length: use the model that it was exported from."
    )


def open_on_engine(model: StoredModel, folder: Path) -> OnEngine:
    assert model.engine
    return engine_type(model.spec.predictor_type, model.engine)(model, folder)


def engine_type(kind: type[Predictor[Any, Any, Any]], engine: str) -> type[OnEngine]:
    """Combines the engine's predictor class with `kind`, so that a user's overrides in `kind` still apply."""
    return type(kind.__name__, (Plugin(source=kind.engines[engine]).find(), kind), {})


def import_engine(engine: str, module: str) -> ModuleType:
    require(
        importlib.util.find_spec(module.partition(".")[0]),
        f"{TITLES[engine]} needs the {engine} extra: in Triptych's folder, run pip install -e '.[{engine}]'.",
    )
    return importlib.import_module(module)


class Agreement(NamedTuple):
    text: str
    is_low: bool


def measure_agreement(
    original: Predictor[Any, Any, Any], exported: OnEngine, inputs: Sequence[Any], source: str
) -> Agreement:
    """Compares an export's answers with the original's. `source` names the inputs in the message."""
    original.warns = exported.warns = False
    pairs = list(zip(*(exported.answers_to_compare(model, inputs) for model in (original, exported)), strict=True))
    require(pairs, f"The export cannot be compared with the original on {source}: all are blank.")
    start, least = f"On {source}", exported.least_agreement
    caution = " So few say little." if len(pairs) < _FEWEST_INPUTS else ""
    if isinstance(pairs[0][0], float):  # A regressor's values are never quite equal.
        error = statistics.fmean(abs(ours - theirs) for ours, theirs in pairs)
        spread = statistics.pstdev(ours for ours, _ in pairs)
        text = (
            f"{start}, {len(pairs):,} values differ from the original's by {error:.3g} on average. The original's "
            f"values have a standard deviation of {spread:.3g}."
        )
        return Agreement(text + caution, error > (1 - least) * spread > 0)
    share = statistics.fmean(ours == theirs for ours, theirs in pairs)
    text = f"{start}, {share:.1%} of {len(pairs):,} {exported.compared} equal the original's."
    return Agreement(text + caution, share < least)
