"""These rules say when a setting of either classifier has no effect."""

from triptych.training.unused_rules import Rule, replaced

CLASSIFIER_RULES = (
    replaced(r"model\.class_weights", "model.loss.source", refuses=True),
    Rule(
        r"model\.(class_weights|label_smoothing)",
        lambda f: f.data.description.classes.scale,
        "the target is a number",
        refuses=True,
    ),
)
