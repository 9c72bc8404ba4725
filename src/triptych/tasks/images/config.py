"""The settings of an image classifier and of its data. Importing them loads no Lightning."""

from dataclasses import dataclass, field
from typing import Literal

from triptych.core import CoreConfig
from triptych.data.options import option
from triptych.errors import require_range
from triptych.nn.config import ModelConfig
from triptych.tasks.classification.config import ClassificationConfig, ClassificationOptions


@dataclass(frozen=True, kw_only=True)
class VisionTransformerConfig(ModelConfig):
    core: CoreConfig = field(default_factory=lambda: CoreConfig(positions="learned"))
    patch_size: int | None = None
    """Side of a patch in pixels. Default: the one that cuts the image into about 8 by 8."""
    stem: Literal["patch", "convolutional"] = "patch"
    """How pixels become tokens."""
    stem_depth: int = 1
    """Residual convolutions that follow each pooling of the convolutional stem."""
    stem_full_resolution: bool = False
    """Add one more convolution before the convolutional stem's first pooling, to keep fine texture."""
    stem_whitening: bool = False
    """Start the convolutional stem with fixed filters that whiten the images' patches. Short runs learn faster."""
    registers: int = 0
    """Learned tokens that attention can use as scratch space, and that the head never reads."""
    pooling: Literal["cls", "mean", "attention", "cls_and_mean"] = "cls"
    """How an image's tokens become one vector. cls_and_mean puts the two side by side, as DINOv2's classifier does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "patch_size", low=1)
        require_range(self, "model.", "stem_depth", "registers", low=0, high=1000)


@dataclass(frozen=True, kw_only=True)
class ImageTaskConfig(ClassificationConfig, VisionTransformerConfig):
    """A vision transformer and its training."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Random changes to training images. All are off by default."""

    crop_padding: int = 0
    """Pad by this many pixels, then crop at random."""
    crop_scale: float = 1.0
    """Below 1: crop at least this share of the area at random, and resize."""
    flip: bool = False
    """Mirror half of the images."""
    alternate_flips: bool = False
    """With flip: mirror each image in every other epoch, so that any two epochs show both of its sides."""
    randaugment: int = 0
    """Magnitude of RandAugment's two operations, up to 30."""
    mixup: float = 0.0
    """Alpha of mixup."""
    cutmix: float = 0.0
    """Alpha of CutMix. With mixup too, each batch gets one of the two."""
    erasing: float = 0.0
    """Chance that a random rectangle of an image is erased."""

    def __post_init__(self) -> None:
        require_range(self, "data.augmentation.", "crop_padding", "mixup", "cutmix", low=0, high=1000)
        require_range(self, "data.augmentation.", "crop_scale", "erasing", low=0, high=1)
        require_range(self, "data.augmentation.", "randaugment", low=0, high=30)


@dataclass(frozen=True, kw_only=True)
class ImageOptions(ClassificationOptions):
    image_column: str | int | None = option(None, "table", "column")
    """The column of images or of their paths. Default: the one named image, path, file or the like."""
    image_size: int | None = option(None, "preparation")
    """Side of the square that images are resized to. Default: their median side, up to 64, or a pretrained model's."""
    center_crop: float | None = option(None, "preparation")
    """Keep a central square of this share of the shorter side, such as 0.875. Default: squash the whole image."""
    crop_originals: bool = option(True, "preparation")
    """Take the crops of augmentation.crop_scale from each image in its own shape, and not from its square."""
    fit_value_range: bool = option(True, "preparation")
    """Scale images of 16 or 32 bits by the range of the training images, and not each by the range of its type."""
    augmentation: Augmentation = field(default_factory=Augmentation, metadata={"roles": ["batches"]})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "image_size", low=1, high=4096)
        require_range(self, "data.", "center_crop", low=0.1, high=1)

    @property
    def keeps_originals(self) -> bool:
        return self.crop_originals and self.augmentation.crop_scale < 1
