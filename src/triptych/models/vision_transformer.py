from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from triptych.core import CoreConfig, MultiHeadAttention, Stack
from triptych.errors import require, require_range
from triptych.models.convolutional_stem import ConvolutionalStem
from triptych.models.image_embedding import ImageEmbedding
from triptych.preprocessing.description import ImageDescription


@dataclass(frozen=True, kw_only=True)
class VisionTransformerConfig:
    core: CoreConfig = field(default_factory=lambda: CoreConfig(positions="learned"))
    patch_size: int | None = None
    """Side of a patch in pixels. Default: the one that cuts the image into about 8 by 8."""
    stem: Literal["patch", "convolutional"] = "patch"
    """How pixels become tokens."""
    stem_depth: int = 1
    """Residual convolutions that follow each pooling of the convolutional stem."""
    stem_full_resolution: bool = False
    """One more convolution before that stem's first pooling, which keeps fine texture."""
    registers: int = 0
    """Learned tokens that attention can use as scratch space, and that the head never reads."""
    pooling: Literal["cls", "mean", "attention"] = "cls"
    """How an image's tokens become one vector."""

    def __post_init__(self) -> None:
        require_range(self, "model.", "patch_size", low=1)
        require_range(self, "model.", "stem_depth", "registers", low=0, high=1000)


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
    return ConvolutionalStem(channels, width, patch, config.stem_depth, full_resolution=config.stem_full_resolution)


class VisionTransformer(nn.Module):
    """An image as a sequence of patches (Dosovitskiy et al., 2021), with optional registers (Darcet et al., 2024)."""

    def __init__(self, config: VisionTransformerConfig, data: ImageDescription, encoder: Stack | None = None) -> None:
        super().__init__()
        core, size = config.core, data.image.size
        divisors = [side for side in range(1, size + 1) if size % side == 0]
        patch = config.patch_size or min(divisors, key=lambda side: abs(size // side - 7.5))
        require(
            size % patch == 0,
            f"model.patch_size ({patch}) must divide the image size ({size}): "
            f"choose among {', '.join(map(str, divisors))}, or set --data.image_size.",
        )
        self.has_cls = config.pooling == "cls"
        stem, grid = _stem(config, data.image.channels, patch), (size // patch, size // patch)
        self.embedding = ImageEmbedding(core, stem, grid, leading=self.has_cls + config.registers)
        self.encoder = encoder or Stack(core)
        self.pool = AttentionPool(core) if config.pooling == "attention" else None
        output = nn.Linear(core.width, len(data.classes)) if data.classes else nn.Identity()
        self.head = nn.Sequential(OrderedDict(output=output))

    def forward(self, images: Tensor) -> Tensor:
        """Normalised (batch, channels, size, size) → (batch, classes) logits."""
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """Normalised (batch, channels, size, size) → (batch, width)."""
        visibility = self.embedding.visibility
        x = self.encoder(self.embedding(images), visibility, outputs=1 if self.has_cls else None)
        if self.has_cls:
            return x[:, 0]
        patches = x[:, visibility.global_tokens :]
        return self.pool(patches) if self.pool else patches.mean(1)
