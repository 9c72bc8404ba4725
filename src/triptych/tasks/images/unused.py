"""These rules say when a setting of an image classifier has no effect."""

from triptych.tasks.classification.unused import CLASSIFIER_RULES
from triptych.training.unused_rules import Rule, needs

UNUSED_RULES = (
    *CLASSIFIER_RULES,
    needs(r"model\.stem_\w+", "model.stem", "convolutional"),
    needs(r"data\.augmentation\.alternate_flips", "data.augmentation.flip", hint=" true"),
    Rule(r"data\.crop_originals", lambda f: f["data.augmentation.crop_scale"] == 1, "nothing is cropped at random"),
)
