"""Generated problems that each test one ability of a causal model."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="probes",
    data=f"{__name__}.data.ProbeData",
    module=f"{__name__}.module.ProbeModule",
    predictor=f"{__name__}.predictor.ProbePredictor",
    scorer=f"{__name__}.scorer.ProbeScorer",
)

__getattr__ = lazy_names(__name__, ProbeData="data", ProbeOptions="data", ProbeModule="module", ProbeConfig="module")
