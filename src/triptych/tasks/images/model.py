"""A vision transformer, with a patch or a convolutional stem."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import CoreConfig, MultiHeadAttention, Stack, Visibility
from triptych.core.positions import absolute_positions
from triptych.errors import require
from triptych.tasks.classification.classes import ClassifierDescription
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.pixels import ImageFormat

_NOISE_FLOOR = 5e-4
"""This is added to each variance, so that whitening does not blow up a direction which holds only noise."""


@dataclass(frozen=True, kw_only=True)
class ImageDescription(ClassifierDescription):
    image: ImageFormat
    image_column: str | None
    trained_with_flips: bool | None = None
    """It is None where that is not recorded, as for a published model."""

    @property
    def input_columns(self) -> list[str]:
        return [self.image_column] if self.image_column else []

    @property
    def identity(self) -> dict[str, Any]:
        return asdict(self.image) | {"size": None, "center_crop": None}

    def inherited_options(self, options: Any) -> dict[str, Any]:
        return {
            "image_size": options.image_size or self.image.size,
            "center_crop": options.center_crop or self.image.center_crop,
        }


def patch_side(config: VisionTransformerConfig, size: int) -> int:
    divisors = [side for side in range(1, size + 1) if size % side == 0]
    patch = config.patch_size or min(divisors, key=lambda side: abs(size // side - 7.5))
    require(
        size % patch == 0,
        f"model.patch_size ({patch}) must divide the image size ({size}): "
        f"choose among {', '.join(map(str, divisors))}, or set --data.image_size.",
    )
    return patch


class ResidualConvolution(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(nn.Conv2d(channels, channels, 3, padding=1), *_activation(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Whitening(nn.Module):
    """Projects 2 by 2 patches on their whitened principal components, with both signs, then a GELU (Jordan, 2024)."""

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.eye(4 * channels).view(-1, channels, 2, 2))

    @property
    def is_fitted(self) -> bool:
        return not self.filters.flatten(1).equal(torch.eye(len(self.filters)).to(self.filters))

    def fit(self, images: Iterable[Tensor]) -> None:
        patches = (F.unfold(self._padded(image[None].double()), 2)[0] for image in images)
        moments = torch.stack([own @ own.T / own.shape[1] for own in patches]).mean(0)
        variances, directions = torch.linalg.eigh(moments)
        self.filters.copy_((directions / (variances + _NOISE_FLOOR).sqrt()).T.view_as(self.filters))

    def forward(self, images: Tensor) -> Tensor:
        return F.gelu(F.conv2d(self._padded(images), torch.cat([self.filters, -self.filters])))

    @staticmethod
    def _padded(images: Tensor) -> Tensor:
        return F.pad(images, (0, 1, 0, 1), mode="replicate")


class ConvolutionalStem(nn.Sequential):
    """Small convolutions and pooling in place of a patch's one projection (Xiao et al., 2021; Hassani et al., 2021).

    It has one stage for each prime factor of the patch size. The channels double at each, up to the width.
    """

    def __init__(
        self, channels: int, width: int, patch: int, depth: int, *, full_resolution: bool = False, whitens: bool = False
    ) -> None:
        super().__init__()
        factors = _prime_factors(patch) or [1]
        if whitens:
            self.append(Whitening(channels))
            channels *= 8
        if full_resolution:
            features = max(8, width // 2 ** len(factors))
            self.extend([nn.Conv2d(channels, features, 3, padding=1), *_activation(features)])
            channels = features
        for stage, factor in enumerate(factors, 1):
            features = max(8, width // 2 ** (len(factors) - stage))
            self.extend([nn.Conv2d(channels, features, 3, padding=1), nn.MaxPool2d(factor), *_activation(features)])
            self.extend(ResidualConvolution(features) for _ in range(depth))
            channels = features
        self.append(nn.Conv2d(channels, width, 1))

    def forward(self, images: Tensor) -> Tensor:
        # Convolutions are faster with channels last. `contiguous` would leave an image with one channel as it is.
        return super().forward(images.clone(memory_format=torch.channels_last))

    def hidden_matrices(self) -> list[Tensor]:
        """Lists the weights that Muon trains: every convolution but the one that reads the pixels."""
        return [layer.weight for layer in self.modules() if isinstance(layer, nn.Conv2d) and layer is not self[0]]


def _activation(channels: int) -> list[nn.Module]:
    # Batch norm would make a result depend on the batch and on the number of devices.
    return [nn.GroupNorm(1, channels), nn.GELU()]


def _prime_factors(number: int) -> list[int]:
    if number == 1:
        return []
    factor = next(divisor for divisor in range(2, number + 1) if number % divisor == 0)
    return [factor, *_prime_factors(number // factor)]


class ImageEmbedding(nn.Module):
    """Embeds patches with their positions, behind `leading` learned tokens: CLS and registers."""

    def __init__(self, core: CoreConfig, patches: nn.Module, grid: tuple[int, int], leading: int) -> None:
        """`patches` turns images into (batch, width, *grid)."""
        super().__init__()
        core.require_rotatable(axes=2)
        self.visibility = Visibility(grid=grid, global_tokens=leading)
        self.patches = patches
        self.positions = absolute_positions(core, grid)
        self.leading = nn.Parameter(torch.randn(1, leading, core.width) * 0.02) if leading else None

    def forward(self, images: Tensor) -> Tensor:
        """Takes (batch, channels, size, size) images, and gives (batch, tokens, width) vectors."""
        x = self.positions(self.patches(images).flatten(2).transpose(1, 2))
        return x if self.leading is None else torch.cat([self.leading.expand(x.shape[0], -1, -1), x], dim=1)


class AttentionPool(nn.Module):
    """One learned query attends to the patches (Lee et al., 2019). It is part of the head, so no variant applies."""

    def __init__(self, core: CoreConfig) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.randn(1, 1, core.width) * 0.02)
        plain = CoreConfig(width=core.width, heads=core.heads, attention_width=core.attention_width)
        self.attention = MultiHeadAttention(plain, "cross")

    def forward(self, patches: Tensor) -> Tensor:
        return self.attention(self.probe.expand(patches.shape[0], -1, -1), memory=patches)[:, 0]


def _stem(config: VisionTransformerConfig, channels: int, patch: int) -> nn.Module:
    width = config.core.width
    if config.stem == "patch":
        return nn.Conv2d(channels, width, kernel_size=patch, stride=patch)
    options = {"full_resolution": config.stem_full_resolution, "whitens": config.stem_whitening}
    return ConvolutionalStem(channels, width, patch, config.stem_depth, **options)


class VisionTransformer(nn.Module):
    """An image as a sequence of patches (Dosovitskiy et al., 2021), with optional registers (Darcet et al., 2024)."""

    def __init__(self, config: VisionTransformerConfig, data: ImageDescription, encoder: Stack | None = None) -> None:
        super().__init__()
        core, size = config.core, data.image.size
        patch = patch_side(config, size)
        self.has_cls, self._has_both = config.pooling.startswith("cls"), config.pooling == "cls_and_mean"
        stem, grid = _stem(config, data.image.channels, patch), (size // patch, size // patch)
        self.embedding = ImageEmbedding(core, stem, grid, leading=self.has_cls + config.registers)
        self.encoder = encoder or Stack(core)
        self.pool = AttentionPool(core) if config.pooling == "attention" else None
        output = nn.Linear((1 + self._has_both) * core.width, len(data.classes)) if data.classes else nn.Identity()
        self.head = nn.Sequential(OrderedDict(output=output))

    def forward(self, images: Tensor) -> Tensor:
        """Takes normalised (batch, channels, size, size) images, and gives (batch, classes) logits."""
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """Takes normalised (batch, channels, size, size) images, and gives (batch, width) features."""
        visibility = self.embedding.visibility
        is_cls_alone = self.has_cls and not self._has_both
        x = self.encoder(self.embedding(images), visibility, keep_first_tokens=1 if is_cls_alone else None)
        if is_cls_alone:
            return x[:, 0]
        patches = x[:, visibility.global_tokens :]
        pooled = self.pool(patches) if self.pool else patches.mean(1)
        return torch.cat([x[:, 0], pooled], dim=1) if self._has_both else pooled


def resized_grid(table: Tensor, side: int) -> Tensor:
    """Interpolates a square grid's position vectors to a grid of another side (Dosovitskiy et al., 2021)."""
    grid = table.unflatten(0, (math.isqrt(len(table)), -1)).permute(2, 0, 1)[None]
    return F.interpolate(grid, size=side, mode="bicubic")[0].flatten(1).T.contiguous()
