"""Defines a metric, the base class of each task's scorer, and bootstrap confidence intervals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np

from triptych.data.reader import Example
from triptych.errors import require
from triptych.models.predictor import Predictor
from triptych.models.subjects import Subject

_SAMPLES = 8

RESAMPLES = 1000
FEWEST_EXAMPLES = 20
"""With fewer examples than this, the bootstrap gives intervals that are far too narrow."""
NO_WIDTH = "every resample of the examples gives the same value, and that is no certainty"
"""Reports give this reason when they leave out an interval of zero width."""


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
    higher_is_better: bool | None
    """With None, the metric is reported, but nothing can be ranked by it."""
    decimals: int = 4
    scale: float = 1.0
    """The top of the metric's range, such as 100 for a percentage. For an error, it is the error of a mere guess."""
    chance: float | None = None
    """Guessing gets this score. A study does not compare two variants that do no better."""
    length: tuple[int, str] | None = None
    """Marks a score that is taken at several lengths, such as (32, "pairs"). A study draws those as a curve."""
    test_only: bool = False
    per_token: bool = False
    """A per-token metric depends on the tokenizer, so it cannot be compared between two tokenizers."""

    @property
    def is_share(self) -> bool:
        """Tells whether it is an accuracy, which a study's report shows in percent."""
        return "accuracy" in self.name and self.scale == 1

    def require_direction(self) -> None:
        require(
            self.higher_is_better is not None,
            f"{self.name} does not say which direction is better: in model.metrics, give its class the argument "
            "higher_is_better, as in {PearsonCorrCoef: {higher_is_better: true}}.",
        )


LOSS = Metric("loss", higher_is_better=False)
TOKEN_LOSS = Metric("loss", higher_is_better=False, per_token=True)


def unsynchronised(metric: "torchmetrics.Metric") -> "torchmetrics.Metric":
    """Keeps a metric from gathering its state from other ranks, since each holds the records of the whole split."""
    metric.distributed_available_fn = _never  # `sync_on_compute` is read only when a metric is built.
    return metric


def _never() -> bool:
    return False


def format_score(metrics: Iterable[Metric], name: str, value: float) -> str:
    """Formats a value with its metric's decimals. `name` may start with a split, as in "test/accuracy"."""
    return f"{value:.{next((m.decimals for m in metrics if f'/{name}'.endswith(f'/{m.name}')), 4)}f}"


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on a whole split."""

    metrics: dict[str, float]
    samples: list[Sample] = field(default_factory=list)
    """A few examples to show, which are the same in each evaluation."""
    signatures: dict[str, str] = field(default_factory=dict)
    confusion: tuple[np.ndarray, list[str]] | None = None
    scatter: dict[str, Any] | None = None
    """In regression, this holds the target's `name`, and some `expected` values with the `predicted` ones."""

    def named(self, split: str) -> dict[str, float]:
        return {f"{split}/{name}": value for name, value in self.metrics.items()}

    def details(self, split: str) -> dict[str, Any]:
        """Returns what results.json holds beside the metrics."""
        details: dict[str, Any] = {}
        if self.signatures:
            details["signatures"] = {f"{split}/{name}": text for name, text in self.signatures.items()}
        if self.confusion:
            details["confusion_matrix"] = {"labels": self.confusion[1], "counts": self.confusion[0].tolist()}
        return details | ({"scatter": self.scatter} if self.scatter else {})


class Scorer(ABC, Generic[Model, Record]):
    """Scores a task, in the same way for validation, the test, `evaluate` and `heads`.

    `records` reduces a batch of examples to what the metrics need, and `score` sees the records of a whole split.
    """

    metrics: ClassVar[Sequence[Metric]]
    """`score` returns these metrics. The first picks the best checkpoint, and `loss` breaks ties."""
    options: ClassVar[tuple[str, ...]] = ()
    """The scorer accepts these options of `evaluate`."""
    constant_metrics: ClassVar[tuple[str, ...]] = ()
    """These metrics are left out when the data allows them only one value. A run that monitors one follows the loss."""
    takes_added_metrics: ClassVar[bool] = False
    """Whether `score` also computes `added_metrics`."""

    def __init__(self, predictor: Model, batch_size: int | None = None, *, quick: bool = False, **options: Any) -> None:
        """`quick` is for scoring that is repeated often, and allows a cheaper search."""
        self.predictor, self.quick, self.chosen = predictor, quick, options
        self.batch_size = batch_size or predictor.batch_size
        self.added_metrics: dict[str, torchmetrics.Metric] = {}
        """The metrics that `model.metrics` adds. They are set before the first record is made."""
        self.module: Any = None
        """If it is set, this LightningModule builds the metrics in place of the task's own class."""

    def build_metrics(self) -> "dict[str, torchmetrics.Metric]":
        """Builds fresh instances of the metrics that the task's LightningModule names."""
        return (self.module or self.predictor.spec.module_type).build_metrics(self.predictor.description)

    @classmethod
    def metric_arguments(cls, description: Any) -> dict[str, Any]:
        """Returns the arguments of an added metric that follow from the data, such as `num_classes`."""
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
        """Returns the metrics for this data. A task overrides it if they depend on the data."""
        return cls.metrics

    @classmethod
    def suited_to(cls, description: Any) -> "type[Scorer[Any, Any]]":
        """Returns the scorer class for this data. A task overrides it to score some of its models in another way."""
        return cls

    @classmethod
    def options_for(cls, data: Any) -> tuple[str, ...]:
        """Returns the accepted options. A task overrides it if they depend on the run."""
        return cls.options

    @property
    def headline(self) -> list[Metric]:
        """Returns the metrics that `heads` shows: the main one and the loss."""
        metrics = self.metrics_for(self.predictor.description)
        return list(dict.fromkeys([metrics[0], *(metric for metric in metrics if metric.name == LOSS.name)]))

    @property
    def has_picture(self) -> bool:
        """Tells whether the evaluations hold a confusion matrix or a scatter plot."""
        return False

    def prepare(self, examples: Iterable[Example]) -> Iterable[Example]:
        """Converts a reader's examples to the form that `records` takes."""
        return examples

    @abstractmethod
    def records(self, examples: list[Example]) -> list[Record]:
        """Returns one record for each example. Records should be small, since those of a whole split are kept."""

    @abstractmethod
    def score(self, records: Sequence[Record]) -> dict[str, float]: ...

    def evaluation(self, records: Sequence[Record]) -> Evaluation:
        return Evaluation(self.score(records))

    def temperature(self, records: Sequence[Record]) -> float:
        """Fits the temperature that calibrates the predictor's logits, from the records of a validation."""
        return 1.0

    def report(self, records: Sequence[Record], data: Any) -> dict[str, Any]:
        """Returns what `evaluate` adds to the metrics, such as their `intervals`. `data` is what was scored."""
        return {"intervals": resampled_intervals(len(records), self.resampler(records), data.groups)}

    def resampler(self, records: Sequence[Record]) -> Callable[[np.ndarray], dict[str, float]]:
        """Returns a function that scores a bootstrap sample, given as row numbers. Override it only for speed."""
        return lambda rows: self.score([records[i] for i in rows])

    def samples(self, examples: list[Example], records: list[Record]) -> list[Sample]:
        results = self.predictor([example.input for example in examples])
        return [
            {"input": example.input, "expected": str(example.target), "predicted": str(next(iter(result.values())))}
            for example, result in zip(examples, results, strict=True)
        ]

    def subject(self, example: Example) -> Subject:
        """Prepares an example so that `heads` can measure its attention."""
        return self.predictor.subject(example.input)

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        """Returns the input and the title of the attention panel that training draws for a sample."""
        return self.predictor.subject(sample["input"]), sample["predicted"]


def sample_positions(count: int) -> np.ndarray:
    """Picks a few positions that are spread over a split, since the split may be sorted by class."""
    return np.unique(np.linspace(0, count - 1, _SAMPLES).astype(int))


def resampled_intervals(
    count: int, measure: Callable[[np.ndarray], dict[str, float]], groups: np.ndarray | None = None
) -> dict[str, list[float]]:
    """Returns a 95% bootstrap interval for each value that `measure` computes from a sample of row numbers.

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
    """Formats an interval with `show` or, if its ends would look the same, with enough decimals to differ."""
    low, high = interval
    if float(show(low)) != float(show(high)):
        return f"{show(low)} to {show(high)}"
    decimals = 1 - math.floor(math.log10(high - low))
    return f"{low:.{decimals}f} to {high:.{decimals}f}"


def of_test(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"test/{name}": value for name, value in values.items()}
