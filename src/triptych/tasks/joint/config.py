"""The settings of joint training, made from those of its tasks. Importing them loads no Lightning."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Literal

from triptych._support.sections import Section
from triptych.core import CoreConfig
from triptych.errors import InputError, require, require_range
from triptych.registry import TaskSpec, built_in_tasks
from triptych.training.task_config import TrainingConfig

MEMBERS = {spec.name: spec for spec in built_in_tasks() if spec.shares_encoder}
SHARED = ["core", *(shared.name for shared in fields(TrainingConfig))]
_FINE_TUNING = ["pretrained", "frozen_layers", "lora", "probe_first"]


def with_members(base: type, field_of: Callable[[TaskSpec], tuple[Any, Any]]) -> Any:
    """Makes a dataclass that adds to `base` a field for each task, of the type and default that `field_of` gives."""
    added = [(name, *field_of(spec)) for name, spec in MEMBERS.items()]
    namespace = {"__doc__": base.__doc__, "__module__": base.__module__}
    return make_dataclass(base.__name__[1:], added, bases=(base,), namespace=namespace, frozen=True, kw_only=True)


def section(kind: type) -> tuple[type, Any]:
    return kind, field(default_factory=kind)


@dataclass(frozen=True, kw_only=True)
class _Sampling:
    """How many passes over each task's data make one joint epoch. Fractions carry over into the next epoch."""

    def __post_init__(self) -> None:
        require_range(self, "data.sampling.", *MEMBERS, low=1e-6, high=1000)


Sampling = with_members(_Sampling, lambda _: (float, 1.0))


@dataclass(frozen=True, kw_only=True)
class _JointOptions(Section):
    """The data of each task, and how they are mixed."""

    tasks: list[Literal[*MEMBERS]] = field(default_factory=lambda: list(MEMBERS))  # type: ignore[valid-type]
    """The tasks to train. The settings of the others are not used."""
    sampling: Sampling = field(default_factory=Sampling)  # type: ignore[valid-type]
    num_workers: int | None = None
    """Processes that load training batches, for each device. Default: chosen from the device and the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.tasks and len(set(self.tasks)) == len(self.tasks)):
            raise InputError("data.tasks must name one task or more, each once.")
        require_range(self, "data.", "num_workers", low=0)
        for task in self.tasks:
            own = getattr(self, task)
            require(own.path, f"data.{task}.path is not set: set it, or leave {task} out of data.tasks.")
            require(not own.num_workers, f"data.{task}.num_workers has no effect: set data.num_workers.")


JointOptions = with_members(_JointOptions, lambda spec: section(spec.options_type))


def _own_settings(spec: TaskSpec) -> type:
    """Makes a task's config without what the tasks share, and with the weight of its loss."""
    own: list[Any] = [
        (f.name, f.type, field(default=f.default, default_factory=f.default_factory))  # type: ignore[call-overload]
        for f in fields(spec.config_type)
        if f.name not in SHARED + _FINE_TUNING and not f.name.startswith("teacher")
    ]
    documented = {"__doc__": f"The {spec.name} task's own settings, and its loss_weight."}
    return make_dataclass(
        spec.name.title(),
        [*own, ("loss_weight", float, 1.0)],
        bases=(Section,),
        namespace=documented,
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
class _JointConfig(TrainingConfig):
    """Several models with one encoder, and their training."""

    core: CoreConfig = field(default_factory=CoreConfig)


JointConfig = with_members(_JointConfig, lambda spec: section(_own_settings(spec)))
