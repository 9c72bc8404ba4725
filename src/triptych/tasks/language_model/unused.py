"""These rules say when a setting of a language model has no effect."""

from triptych.training.unused_rules import Rule

UNUSED_RULES = (
    Rule(
        r"model\.test_longer",
        lambda f: f["model.core.positions"] == "learned",
        "learned positions end at data.max_length",
        refuses=True,
    ),
)
