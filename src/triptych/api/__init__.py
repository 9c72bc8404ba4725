"""The commands as functions. Each imports what it needs when it is called, and raises InputError for bad input."""

from triptych.api.conversion import convert
from triptych.api.evaluation import evaluate
from triptych.api.language import harness, passkey
from triptych.api.models import attend, head_scores, intervene, lens, load, patch
from triptych.api.studies import ablate, bench
from triptych.api.training import build, train

__all__ = [
    "ablate",
    "attend",
    "bench",
    "build",
    "convert",
    "evaluate",
    "harness",
    "head_scores",
    "intervene",
    "lens",
    "load",
    "passkey",
    "patch",
    "train",
]
