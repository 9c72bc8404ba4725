"""Causal language modelling."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="language_model",
    data=f"{__name__}.data.LanguageData",
    module=f"{__name__}.module.LanguageModule",
    predictor=f"{__name__}.predictor.LanguagePredictor",
    scorer=f"{__name__}.scorer.LanguageScorer",
    config=f"{__name__}.config.LanguageTaskConfig",
    options=f"{__name__}.config.LanguageOptions",
    network=f"{__name__}.model.LanguageModel",
    network_config=f"{__name__}.model.LanguageModelConfig",
    description=f"{__name__}.model.LanguageModelDescription",
    families={"gpt2": f"{__name__}.gpt2.GPT2"}
    | {name: f"{__name__}.llama.{name.upper()}" for name in ("llama", "qwen2", "qwen3")},
)

__getattr__ = lazy_names(
    __name__, LanguageData="data", LanguageOptions="config", LanguageModule="module", LanguageTaskConfig="config"
)
