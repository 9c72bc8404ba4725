"""These rules say when a setting of a translator has no effect."""

from triptych.training.unused_rules import Rule

UNUSED_RULES = (
    Rule(
        r"model\.search\.length_penalty",
        lambda facts: facts["model.search.beam_size"] == 1,
        "the beam holds one hypothesis",
    ),
)
