"""The input adapter for images."""

import torch
from torch import Tensor, nn

from triptych.core import CoreConfig, Visibility
from triptych.core.positions import absolute_positions


class ImageEmbedding(nn.Module):
    """Patches with their positions, behind `leading` learned tokens: CLS and registers."""

    def __init__(self, core: CoreConfig, patches: nn.Module, grid: tuple[int, int], leading: int) -> None:
        """`patches` turns images into (batch, width, *grid)."""
        super().__init__()
        core.require_rotatable(axes=2)
        self.visibility = Visibility(grid=grid, global_tokens=leading)
        self.patches = patches
        self.positions = absolute_positions(core, grid)
        self.leading = nn.Parameter(torch.randn(1, leading, core.width) * 0.02) if leading else None

    def forward(self, images: Tensor) -> Tensor:
        """(batch, channels, size, size) → (batch, tokens, width)."""
        x = self.positions(self.patches(images).flatten(2).transpose(1, 2))
        return x if self.leading is None else torch.cat([self.leading.expand(x.shape[0], -1, -1), x], dim=1)
