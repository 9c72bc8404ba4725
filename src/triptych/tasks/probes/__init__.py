"""Generated problems that each test one ability of a causal model."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="probes",
    data=f"{__name__}.data.ProbeData",
    module=f"{__name__}.module.ProbeModule",
    predictor=f"{__name__}.predictor.ProbePredictor",
    scorer=f"{__name__}.scorer.ProbeScorer",
    config=f"{__name__}.config.ProbeConfig",
    options=f"{__name__}.config.ProbeOptions",
    network=f"{__name__}.predictor.ProbeModel",
    network_config="triptych.nn.config.TextModelConfig",
    description=f"{__name__}.predictor.ProbeDescription",
)

__getattr__ = lazy_names(__name__, ProbeData="data", ProbeOptions="config", ProbeModule="module", ProbeConfig="config")
