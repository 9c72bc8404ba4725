"""Any set of the tasks that have an encoder, trained at once around a shared one."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="joint",
    data=f"{__name__}.data.JointData",
    module=f"{__name__}.module.JointModule",
    config=f"{__name__}.config.JointConfig",
    options=f"{__name__}.config.JointOptions",
)

__getattr__ = lazy_names(__name__, JointData="data", JointOptions="config", JointModule="module", JointConfig="config")
