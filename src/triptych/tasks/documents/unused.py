"""These rules say when a setting of a document classifier has no effect."""

from triptych.tasks.classification.unused import CLASSIFIER_RULES
from triptych.training.unused_rules import Rule, needs, replaced

UNUSED_RULES = (
    *CLASSIFIER_RULES,
    replaced(r"model\.adversarial_noise", "model.loss.source", refuses=True),
    replaced(r"model\.adversarial_noise", "model.teacher", refuses=True),
    needs(r"model\.global_cls", "model.pooling", "cls"),
    Rule(r"model\.segments", lambda f: not f.data.description.pair_column, "the data has no pairs of texts"),
    Rule(r"data\.train_crop", lambda f: f.data.description.pair_column, "a pair is read from its starts"),
)
