"""These rules say when a setting of either classifier has no effect."""

from triptych.training.unused_rules import Rule, replaced_by_own_loss

CLASSIFIER_RULES = (
    replaced_by_own_loss(r"model\.class_weights"),
    Rule(
        r"model\.(class_weights|label_smoothing)",
        lambda f: f.data.description.classes.scale,
        "the target is a number",
        refuses=True,
    ),
)
