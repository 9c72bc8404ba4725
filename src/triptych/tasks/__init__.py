"""One LightningModule per task: a model's loss, metrics and optimiser."""

from triptych.tasks.base import Task
from triptych.tasks.joint import JointTask
from triptych.tasks.table import SINGLE_TASKS

TASKS: dict[str, type[Task]] = {**SINGLE_TASKS, "joint": JointTask}
"""By the name that a config's `task` gives."""
