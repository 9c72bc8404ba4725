"""What every task scores by: metrics with a direction, a scorer, and bootstrap intervals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np

from triptych.data.reader import Example
from triptych.models.predictor import Predictor
from triptych.models.subjects import Subject

_SAMPLES = 8

RESAMPLES = 1000
FEWEST_EXAMPLES = 20
"""Below this, resampling gives intervals that are far too narrow."""
NO_WIDTH = "every resample of the examples gives the same value, and that is no certainty"
"""Why an interval without width is left out."""


if TYPE_CHECKING:
    import torchmetrics


Record = TypeVar("Record")
Model = TypeVar("Model", bound=Predictor[Any, Any, Any])
Sample = dict[str, Any]
"""An example to show: its `input` (text or a picture), and the `expected` and `predicted` answers."""


@dataclass(frozen=True)
class Metric:
    name: str
    _: KW_ONLY
    higher_is_better: bool
    decimals: int = 4
    scale: float = 1.0
    """The top of its range, such as 100 for a percentage. For an error, that of a guess."""
    length: tuple[int, str] | None = None
    """For one score that is taken at several lengths, such as (32, "pairs"). A study draws those as a curve."""
    test_only: bool = False
    per_token: bool = False
    """Whether it depends on the tokenizer, and so cannot be compared between two."""


LOSS = Metric("loss", higher_is_better=False)
TOKEN_LOSS = Metric("loss", higher_is_better=False, per_token=True)


def format_score(metrics: Iterable[Metric], name: str, value: float) -> str:
    """`name` may start with a split."""
    return f"{value:.{next((m.decimals for m in metrics if f'/{name}'.endswith(f'/{m.name}')), 4)}f}"


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on a whole split."""

    metrics: dict[str, float]
    samples: list[Sample] = field(default_factory=list)
    """A few, and the same ones each time."""
    signatures: dict[str, str] = field(default_factory=dict)
    confusion: tuple[np.ndarray, list[str]] | None = None
    parts: dict[str, "Evaluation"] = field(default_factory=dict)
    """Where several tasks train together, each task's own."""
    scatter: dict[str, Any] | None = None
    """In regression: the target's `name`, and some `expected` values with the `predicted` ones."""

    @property
    def by_task(self) -> dict[str, "Evaluation"]:
        """Its parts, or itself under no name."""
        return self.parts or {"": self}

    def named(self, split: str) -> dict[str, float]:
        return {f"{split}/{name}": value for name, value in self.metrics.items()}

    def details(self, split: str) -> dict[str, Any]:
        """What results.json holds beside the metrics."""
        details: dict[str, Any] = {}
        if self.signatures:
            details["signatures"] = {f"{split}/{name}": text for name, text in self.signatures.items()}
        if self.confusion:
            details["confusion_matrix"] = {"labels": self.confusion[1], "counts": self.confusion[0].tolist()}
        return details | ({"scatter": self.scatter} if self.scatter else {})


class Scorer(ABC, Generic[Model, Record]):
    """How a task is scored, by validation, the test, `evaluate` and `heads` alike.

    `records` reduces a batch of examples to what the metrics need, and `score` sees the records of a whole split.
    """

    metrics: ClassVar[Sequence[Metric]]
    """Those that `score` gives. The first picks the best checkpoint, and `loss` breaks ties."""
    options: ClassVar[tuple[str, ...]] = ()
    """Those of `evaluate` that it takes."""
    constant_metrics: ClassVar[tuple[str, ...]] = ()
    """Those that are left out where the data gives them one value only. A run that monitors one follows the loss."""

    def __init__(self, predictor: Model, batch_size: int | None = None, *, quick: bool = False, **options: Any) -> None:
        """`quick` is for scoring that is repeated often, and allows a cheaper search."""
        self.predictor, self.quick, self.chosen = predictor, quick, options
        self.batch_size = batch_size or predictor.batch_size
        self.added_metrics: dict[str, torchmetrics.Metric] = {}
        """Those of `model.metrics`. They are set before the first record is made."""

    def build_metrics(self) -> "dict[str, torchmetrics.Metric]":
        """Gives new ones of those that the task's module names."""
        return self.predictor.spec.module_type.build_metrics(self.predictor.description)

    @classmethod
    def metric_arguments(cls, description: Any) -> dict[str, Any]:
        """Gives what the data settles of an added metric's arguments, such as `num_classes`."""
        return {}

    @classmethod
    def trial_outputs(cls, description: Any) -> tuple[Any, Any]:
        """Makes up predictions and targets, on which an added metric is tried before training."""
        raise NotImplementedError

    @classmethod
    def compute_metric(cls, metric: "torchmetrics.Metric", predictions: Any, targets: Any) -> float:
        metric.reset()
        metric.update(predictions, targets)
        return float(metric.compute())

    @classmethod
    def metrics_for(cls, description: Any) -> Sequence[Metric]:
        """For a task whose metrics depend on its data."""
        return cls.metrics

    @classmethod
    def suited_to(cls, description: Any) -> "type[Scorer[Any, Any]]":
        """For a task that scores some of its models in another way."""
        return cls

    @classmethod
    def options_for(cls, data: Any) -> tuple[str, ...]:
        """For a task whose options depend on the run."""
        return cls.options

    @property
    def headline(self) -> list[Metric]:
        """The metrics that `heads` shows."""
        metrics = self.metrics_for(self.predictor.description)
        return list(dict.fromkeys([metrics[0], *(metric for metric in metrics if metric.name == LOSS.name)]))

    @property
    def has_picture(self) -> bool:
        """Whether its evaluations hold a confusion matrix or a scatter plot."""
        return False

    def prepare(self, examples: Iterable[Example]) -> Iterable[Example]:
        """From the examples of a reader to those that `records` takes."""
        return examples

    @abstractmethod
    def records(self, examples: list[Example]) -> list[Record]:
        """One for each example. They should be small, since a whole split's are kept."""

    @abstractmethod
    def score(self, records: Sequence[Record]) -> dict[str, float]: ...

    def evaluation(self, records: Sequence[Record]) -> Evaluation:
        return Evaluation(self.score(records))

    def temperature(self, records: Sequence[Record]) -> float:
        """What the predictor's logits are to be divided by, given the records of a validation."""
        return 1.0

    def report(self, records: Sequence[Record], data: Any) -> dict[str, Any]:
        """What `evaluate` adds to the metrics: their `intervals`, and anything else. `data` is what it scores."""
        return {"intervals": resampled_intervals(len(records), self.resampler(records), data.groups)}

    def resampler(self, records: Sequence[Record]) -> Callable[[np.ndarray], dict[str, float]]:
        """From the row numbers of a resample to its metrics. A task overrides this only to be faster."""
        return lambda rows: self.score([records[i] for i in rows])

    def samples(self, examples: list[Example], records: list[Record]) -> list[Sample]:
        results = self.predictor([example.input for example in examples])
        return [
            {"input": example.input, "expected": str(example.target), "predicted": str(next(iter(result.values())))}
            for example, result in zip(examples, results, strict=True)
        ]

    def subject(self, example: Example) -> Subject:
        """An example whose attention `heads` measures."""
        return self.predictor.subject(example.input)

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        """A sample's attention to draw during training, and its title."""
        return self.predictor.subject(sample["input"]), sample["predicted"]


def sample_positions(count: int) -> np.ndarray:
    """A few positions spread over a split, which may be sorted by class."""
    return np.unique(np.linspace(0, count - 1, _SAMPLES).astype(int))


def resampled_intervals(
    count: int, measure: Callable[[np.ndarray], dict[str, float]], groups: np.ndarray | None = None
) -> dict[str, list[float]]:
    """Of each value that `measure` gives for a resample, which it takes as row numbers.

    Examples with the same number in `groups` are not independent, so they are drawn together.
    """
    random, size = np.random.default_rng(0), count if groups is None else groups.max() + 1

    def resample() -> np.ndarray:
        drawn = random.integers(size, size=size)
        return drawn if groups is None else np.repeat(np.arange(count), np.bincount(drawn, minlength=size)[groups])

    samples = [measure(resample()) for _ in range(RESAMPLES)]
    # A value that only a few examples have is missing from some resamples.
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: np.percentile([own[name] for own in samples if name in own], [2.5, 97.5]).tolist() for name in names}


def mean_interval(values: np.ndarray) -> list[float]:
    return resampled_intervals(len(values), lambda rows: {"mean": values[rows].mean()})["mean"]


def has_width(interval: Sequence[float]) -> bool:
    return not math.isclose(*interval, rel_tol=1e-9, abs_tol=1e-9)


def interval_text(interval: Sequence[float], show: Callable[[float], str]) -> str:
    """Its ends as `show` writes them or, if those would look the same, with enough decimals to differ."""
    low, high = interval
    if float(show(low)) != float(show(high)):
        return f"{show(low)} to {show(high)}"
    decimals = 1 - math.floor(math.log10(high - low))
    return f"{low:.{decimals}f} to {high:.{decimals}f}"


def of_test(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"test/{name}": value for name, value in values.items()}
