"""Reads the tasks of `triptych bench`, as a YAML file lists them."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from triptych._support.places import PRESETS
from triptych.errors import InputError, listing, require
from triptych.storage.config_files import Preset, find_config, flatten, read_layer
from triptych.storage.yaml_files import read_yaml
from triptych.studies.design import require_grid, require_sizes
from triptych.studies.tuning import DEFAULT_FACTORS, factors_of

SUITES = ("quick", "medium", "full")
_CAUSES = {
    "dataclass_type": "it should hold keys, such as config",
    "unexpected_keyword_argument": "there is no such key",
}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class SuiteTask:
    config: str
    """Names a preset or a file."""
    settings: dict[str, Any] = field(default_factory=dict)
    title: str = ""
    description: str = ""
    """Says in a sentence what the task is. The default names its kind and its data."""
    table: str = ""
    """Names the overview table that shows this task."""
    metrics: list[str] = field(default_factory=list)
    """These metrics get verdicts. The default is the one that picks a run's best checkpoint."""
    margin: float | None = None
    """Two scores that differ by less are equivalent. The default is a point of a score, or 1% of an error."""
    sizes: tuple[float, ...] = ()
    """The task is trained at each of these sizes, unless the command gives others."""
    verdicts: bool = True
    """Without verdicts, a task runs few seeds, and its scores are only shown."""
    state_at: int | None = None
    """The tasks that have this are plotted together, against the size of the state after so many tokens."""
    must_see_attention: bool = True
    without_rotary: Literal["none", "sinusoidal", "learned"] = "sinusoidal"
    """A mixer that cannot take the config's rotary positions gets these instead."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Suite:
    tasks: dict[str, SuiteTask]
    note: str = ""
    """This text stands at the top of the report."""
    seeds: int = 5
    max_seeds: int | None = None
    """A comparison that is still open gets more seeds, in rounds, up to this many."""
    tune: tuple[float, ...] = DEFAULT_FACTORS
    settings: dict[str, Any] = field(default_factory=dict)
    """These settings apply to every task."""
    cost_task: str = ""
    """Costs are measured on this task's blocks, if it is run. The default is the first task."""
    cost_lengths: tuple[int, ...] = (128, 256, 512, 1024, 2048, 4096)

    @classmethod
    def read(cls, name: str) -> Self:
        path = PRESETS / "bench" / f"{name}.yaml" if name in SUITES else Path(name).expanduser()
        require(path.is_file(), f"--suite takes {', '.join(SUITES)} or a YAML file, and {name} is none of those.")
        try:
            suite = TypeAdapter(cls).validate_python(read_yaml(path, has_names=True))
        except ValidationError as error:
            first = error.errors()[0]
            cause = _CAUSES.get(first["type"], first["msg"].lower())
            raise InputError(f"{path}: {'.'.join(map(str, first['loc'])) or 'suite'}: {cause}.") from error
        require(suite.tasks, f"{path} lists no tasks.")
        require(suite.seeds >= 1, f"{path}: seeds must be at least 1.")
        require(suite.max_seeds is None or suite.max_seeds >= suite.seeds, f"{path}: max_seeds is less than seeds.")
        require_grid(factors_of(True, suite.tune), f"{path}: tune")
        require(suite.cost_task in ("", *suite.tasks), f"{path}: cost_task must be one of its tasks.")
        require(min(suite.cost_lengths, default=0) > 0, f"{path}: cost_lengths takes lengths of at least 1.")
        for name, task in suite.tasks.items():
            require(name.replace("-", "_").isidentifier(), f"{path}: {name!r} names a folder, so keep it to one word.")
            require(task.margin is None or 0 < task.margin < math.inf, f"{path}: {name}'s margin must be above 0.")
            require(task.state_at is None or task.state_at > 1, f"{path}: {name}'s state_at must be at least 2.")
            require_sizes(task.sizes, f"{path}: {name}'s sizes")
            if (beside := path.parent / task.config).is_file():
                suite.tasks[name] = replace(task, config=str(beside))
        return suite

    def only(self, names: list[str]) -> Self:
        for name in names or [""]:
            require(name in self.tasks, f"--tasks takes some of {listing(self.tasks, 30)}, not {name!r}.")
        return replace(self, tasks={name: task for name, task in self.tasks.items() if name in names})

    def layers(self, name: str, trust_code: bool) -> list[dict[str, Any]]:
        """Returns a task's config, followed by the suite's changes to it."""
        task = self.tasks[name]
        return [
            read_layer(find_config(task.config), trust_code),
            Preset(flatten(self.settings)),
            flatten(task.settings),
        ]
