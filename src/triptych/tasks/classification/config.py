"""The `model` and `data` settings that both classifiers have."""

from dataclasses import dataclass
from typing import Literal

from triptych.data.files import columns
from triptych.data.options import USUAL_FRACTION, DataOptions, having_role, option
from triptych.errors import require, require_range
from triptych.training.task_config import AddedMetrics, SmoothedConfig

PLAIN_SETTINGS = {"label_smoothing": 0.0, "class_weights": "none"}


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig(SmoothedConfig):
    class_weights: Literal["none", "balanced"] = "none"
    """balanced: a rare class weighs as much in the loss as a common one."""
    probe_first: bool = True
    """With model.pretrained, start a new head as a linear probe on the frozen features, and not from zero."""
    metrics: AddedMetrics = None
    """More torchmetrics classes to report, such as [AUROC] or {CohenKappa: {weights: quadratic}}."""


@dataclass(frozen=True, kw_only=True)
class TableOptions(DataOptions):
    header: bool | None = option(None, "table")
    """Whether a table's first row names its columns. Default: as it looks."""
    label_column: columns.Choice = option(None, "table", "column", "label")
    """By name or number, or several of 0 and 1. Default: the column named label, class, category or the like."""


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(TableOptions):
    labelled_by: str | None = option(None, "source")
    """For data without labels: a run or a published classifier. Scores then measure agreement with its answers."""
    regression: bool | None = option(None, "preparation", "label")
    """Whether the label is a number to predict. Default: if its values are plainly not classes."""
    decimal: Literal["point", "comma"] | None = option(None, "table", "label")
    """The decimal mark of a number to predict. Default: as the training data shows."""
    label_separator: str | None = option(None, "kept", "label")
    """Splits a cell into several labels, such as ';'. Cells that hold lists need none."""
    literal_labels: bool = option(False, "kept", "label")
    """Take labels for names of classes even if they look like numbers, vectors, lists, slips or split folders."""
    exclude_classes: str | list[str] | None = option(None, "kept", "label")
    """Classes to leave out of every split, such as unsup or spam,other."""
    min_validation: int = option(0, "preparation")
    """Train on everything if the usual validation split would have fewer examples than this."""
    batch_size: int = option(32, "batches")
    """Examples in a batch, over all devices together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "batch_size", low=1)
        require(self.label_separator != "", "data.label_separator cannot be empty.")
        require_range(self, "data.", "min_validation", low=0)
        for name in ("label_separator", "literal_labels"):
            require(not (self.regression and getattr(self, name)), f"data.{name} is for classes, not data.regression.")
        for name in sorted(having_role(self, "label")) if self.labelled_by else ():
            is_unset = getattr(self, name) == getattr(ClassificationOptions, name)
            require(is_unset, f"data.{name} is for the data's own labels, which data.labelled_by replaces.")

    def carves_validation(self, examples: int) -> bool:
        return self.validation_fraction != USUAL_FRACTION or examples * USUAL_FRACTION >= self.min_validation
