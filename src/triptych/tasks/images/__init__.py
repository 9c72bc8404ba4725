"""Image classification, with a vision transformer."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="images",
    data=f"{__name__}.data.ImageData",
    module=f"{__name__}.module.ImageModule",
    predictor=f"{__name__}.predictor.ImagePredictor",
    scorer=f"{__name__}.scorer.ImageScorer",
    config=f"{__name__}.config.ImageTaskConfig",
    options=f"{__name__}.config.ImageOptions",
    network=f"{__name__}.model.VisionTransformer",
    network_config=f"{__name__}.config.VisionTransformerConfig",
    description=f"{__name__}.model.ImageDescription",
    families={"vit": f"{__name__}.vit.VIT", "dinov2": f"{__name__}.vit.DINOV2"},
    shares_encoder=True,
)

__getattr__ = lazy_names(
    __name__, ImageData="data", ImageOptions="config", ImageModule="module", ImageTaskConfig="config"
)
