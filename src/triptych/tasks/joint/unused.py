"""A task's own rules say when one of its settings has no effect in joint training."""

import re

from triptych.tasks.joint.config import MEMBERS
from triptych.training.unused_rules import Facts, Rule

_KEY_OF_A_TASK = r"(?:model|data\.sampling|data)\.({})(?:\..*)?"
UNUSED_RULES = tuple(Rule(_KEY_OF_A_TASK.format(task), bool, f"{task} is not among data.tasks") for task in MEMBERS)
"""They meet only the keys that `in_own_task` has not handed to a task."""


def in_own_task(key: str, facts: Facts) -> tuple[str, Facts]:
    """Spells a key such as model.images.stem as its task does, and gives the facts of that task."""
    if not (match := re.fullmatch(_KEY_OF_A_TASK.format("|".join(facts.data.members)), key)):
        return key, facts
    task = match[1]
    settings = {other.replace(f".{task}.", "."): value for other, value in facts.settings.items()}
    return key.replace(f".{task}.", "."), Facts(settings, facts.data.members[task])
