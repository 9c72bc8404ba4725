"""The training settings that both classifiers have."""

from dataclasses import dataclass
from typing import Literal

from triptych.training.added_metrics import AddedMetrics
from triptych.training.task_config import SmoothedConfig
from triptych.training.unused_rules import Rule, replaced_by_own_loss

UNUSED_RULES = (
    replaced_by_own_loss(r"model\.class_weights"),
    Rule(
        r"model\.(class_weights|label_smoothing)",
        lambda f: f.data.description.classes.scale,
        "the target is a number",
        refuses=True,
    ),
)
PLAIN_SETTINGS = {"label_smoothing": 0.0, "class_weights": "none"}


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig(SmoothedConfig):
    class_weights: Literal["none", "balanced"] = "none"
    """balanced: a rare class weighs as much in the loss as a common one."""
    probe_first: bool = True
    """With model.pretrained, start a new head as a linear probe on the frozen features, and not from zero."""
    metrics: AddedMetrics = None
    """More torchmetrics classes to report, such as [AUROC] or {CohenKappa: {weights: quadratic}}."""
