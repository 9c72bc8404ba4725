"""Causal language modelling."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="language_model",
    data=f"{__name__}.data.LanguageData",
    module=f"{__name__}.module.LanguageModule",
    predictor=f"{__name__}.predictor.LanguagePredictor",
    scorer=f"{__name__}.scorer.LanguageScorer",
    families={"gpt2": f"{__name__}.gpt2.GPT2"}
    | {name: f"{__name__}.llama.{name.upper()}" for name in ("llama", "qwen2", "qwen3")},
)

__getattr__ = lazy_names(
    __name__, LanguageData="data", LanguageOptions="data", LanguageModule="module", LanguageTaskConfig="module"
)
