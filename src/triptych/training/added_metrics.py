"""The torchmetrics classes that `model.metrics`, or a subclass of a task's module, adds to the task's own."""

import inspect
import re
import warnings
from typing import Any

import torchmetrics
from torchmetrics import classification, regression, text

from triptych.errors import InputError, require
from triptych.evaluation.scorer import Metric, Scorer, unsynchronised
from triptych.training.task_config import AddedMetrics, metrics_by_name

_DIRECTION = "higher_is_better"
_CORRECTED_DIRECTIONS = {"WordInfoPreserved": True}
"""torchmetrics declares the wrong direction for these."""


def build_added_metrics(
    chosen: AddedMetrics, scorer: type[Scorer[Any, Any]], description: Any
) -> dict[str, torchmetrics.Metric]:
    """Builds the chosen metrics under the names that they are logged by: `CohenKappa` becomes `cohen_kappa`."""
    metrics, own = {}, {metric.name for metric in scorer.metrics_for(description)}
    for name, arguments in metrics_by_name(chosen).items():
        kind, key = _find(name), _logged_name(name)
        arguments.pop(_DIRECTION, None)
        require(key not in own, f"model.metrics: this task reports {key} already.")
        accepted = inspect.signature(kind.__new__).parameters.keys() | inspect.signature(kind.__init__).parameters
        known = {own: value for own, value in scorer.metric_arguments(description).items() if own in accepted}
        try:
            # Every rank holds the records of the whole split, so there is nothing to synchronise.
            metrics[key] = kind(**known | arguments, sync_on_compute=False)
        except (TypeError, ValueError, ImportError) as error:
            raise InputError(f"model.metrics: {name} cannot be built: {' '.join(str(error).split())}") from error
    return metrics


def describe_metrics(config: Any, scorer: type[Scorer[Any, Any]], description: Any) -> list[Metric]:
    """Lists a config's added metrics, and refuses one that does not turn this task's outputs into one number."""
    found, chosen = [], getattr(config, "metrics", None)
    built = build_added_metrics(chosen, scorer, description)
    for kind, arguments in metrics_by_name(chosen).items():
        metric = built[name := _logged_name(kind)]
        try:
            with warnings.catch_warnings(action="ignore"):
                scorer.compute_metric(metric, *scorer.trial_outputs(description))
        except Exception as error:  # A metric rejects inputs of the wrong kind in many ways.
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"model.metrics: {name} gives no single number for this task ({cause}).") from error
        direction = arguments.get(_DIRECTION, _CORRECTED_DIRECTIONS.get(kind, metric.higher_is_better))
        require(isinstance(direction, bool | None), f"model.metrics: {_DIRECTION} of {kind} must be true or false.")
        found.append(Metric(name, higher_is_better=direction))
    return found


def metrics_of_subclass(module: Any, description: Any) -> dict[str, torchmetrics.Metric]:
    """Returns the metrics that a module's `build_metrics` adds to those of its task's class, or builds otherwise."""
    of_task = module.spec.module_type.build_metrics
    if module.build_metrics is of_task:
        return {}
    usual = {name: _definition(metric) for name, metric in of_task(description).items()}
    own = module.build_metrics(description)
    return {name: unsynchronised(metric) for name, metric in own.items() if _definition(metric) != usual.get(name)}


def _definition(metric: torchmetrics.Metric) -> tuple[type, dict[str, Any]]:
    return type(metric), {name: own for name, own in vars(metric).items() if isinstance(own, int | float | str | None)}


def _logged_name(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _find(name: str) -> Any:
    for package in (classification, regression, text):
        if isinstance(kind := getattr(package, name, None), type) and issubclass(kind, torchmetrics.Metric):
            return kind
    raise InputError(f"model.metrics: torchmetrics has no class {name!r} for classification, regression or text.")
