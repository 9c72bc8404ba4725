"""These rules say when a setting of a probe has no effect."""

from dataclasses import fields

from triptych.data.options import DataOptions
from triptych.training.unused_rules import Rule

_FOR_FILES = {option.name for option in fields(DataOptions)} - {"path", "split_seed", "num_workers"}
UNUSED_RULES = (Rule(rf"data\.({'|'.join(_FOR_FILES)})", bool, "a probe's data is generated", refuses=True),)
