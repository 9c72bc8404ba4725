"""The torchmetrics classes that `model.metrics` adds to a task's own."""

import inspect
import re
import warnings
from typing import Any

import torchmetrics
from torchmetrics import classification, regression, text

from triptych.errors import InputError, require
from triptych.evaluation.scorer import Metric, Scorer
from triptych.training.task_config import AddedMetrics


def build_added_metrics(
    chosen: AddedMetrics, scorer: type[Scorer[Any, Any]], description: Any
) -> dict[str, torchmetrics.Metric]:
    """Builds the chosen metrics under the names that they are logged by: `CohenKappa` becomes `cohen_kappa`."""
    metrics, own = {}, {metric.name for metric in scorer.metrics_for(description)}
    for name, arguments in (dict.fromkeys(chosen) if isinstance(chosen, list) else chosen or {}).items():
        kind, key = _find(name), re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
        require(key not in own, f"model.metrics: this task reports {key} already.")
        accepted = inspect.signature(kind.__new__).parameters.keys() | inspect.signature(kind.__init__).parameters
        known = {own: value for own, value in scorer.metric_arguments(description).items() if own in accepted}
        try:
            # Every rank holds the records of the whole split, so there is nothing to synchronise.
            metrics[key] = kind(**known | (arguments or {}), sync_on_compute=False)
        except (TypeError, ValueError, ImportError) as error:
            raise InputError(f"model.metrics: {name} cannot be built: {' '.join(str(error).split())}") from error
    return metrics


def describe_metrics(config: Any, scorer: type[Scorer[Any, Any]], description: Any) -> list[Metric]:
    """Lists a config's added metrics, and refuses one that does not turn this task's outputs into one number."""
    found = []
    for name, metric in build_added_metrics(getattr(config, "metrics", None), scorer, description).items():
        try:
            with warnings.catch_warnings(action="ignore"):
                scorer.compute_metric(metric, *scorer.trial_outputs(description))
        except Exception as error:  # A metric rejects inputs of the wrong kind in many ways.
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"model.metrics: {name} gives no single number for this task ({cause}).") from error
        require(metric.higher_is_better is not None, f"model.metrics: {name} does not say which direction is better.")
        found.append(Metric(name, higher_is_better=bool(metric.higher_is_better)))
    return found


def _find(name: str) -> Any:
    for package in (classification, regression, text):
        if isinstance(kind := getattr(package, name, None), type) and issubclass(kind, torchmetrics.Metric):
            return kind
    raise InputError(f"model.metrics: torchmetrics has no class {name!r} for classification, regression or text.")
