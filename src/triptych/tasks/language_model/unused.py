"""These rules say when a setting of a language model has no effect."""

from triptych.training.unused_rules import Rule, replaced

UNUSED_RULES = (
    Rule(
        r"model\.test_longer",
        lambda f: f["model.core.positions"] == "learned",
        "learned positions end at data.max_length",
        refuses=True,
    ),
    replaced(r"data\.(tokens|vocabulary_size|lowercase)", "data.tokenizer", refuses=True),
)
