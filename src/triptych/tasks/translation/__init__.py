"""Translation, with an encoder and a decoder."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="translation",
    data=f"{__name__}.data.TranslationData",
    module=f"{__name__}.module.TranslationModule",
    predictor=f"{__name__}.predictor.TranslationPredictor",
    scorer=f"{__name__}.scorer.TranslationScorer",
    config=f"{__name__}.config.TranslationTaskConfig",
    options=f"{__name__}.config.TranslationOptions",
    network=f"{__name__}.model.Translator",
    network_config=f"{__name__}.config.TranslatorConfig",
    description=f"{__name__}.model.TranslationDescription",
    families={"t5": f"{__name__}.t5.T5", "umt5": f"{__name__}.t5.UMT5", "marian": f"{__name__}.marian.MARIAN"},
    shares_encoder=True,
)

__getattr__ = lazy_names(
    __name__,
    TranslationData="data",
    TranslationOptions="config",
    TranslationModule="module",
    TranslationTaskConfig="config",
)
