"""Causal language modelling."""

from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="language_model",
    data=f"{__name__}.data.LanguageData",
    module=f"{__name__}.module.LanguageModule",
    predictor=f"{__name__}.predictor.LanguagePredictor",
    scorer=f"{__name__}.module.LanguageScorer",
    families={"gpt2": f"{__name__}.gpt2.GPT2"}
    | {name: f"{__name__}.llama.{name.upper()}" for name in ("llama", "qwen2", "qwen3")},
)
