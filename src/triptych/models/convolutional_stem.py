"""Small convolutions and pooling in place of a patch's one projection (Xiao et al., 2021; Hassani et al., 2021)."""

import torch
from torch import Tensor, nn


class ResidualConvolution(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(nn.Conv2d(channels, channels, 3, padding=1), *_activation(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ConvolutionalStem(nn.Sequential):
    """One stage for each prime factor of the patch size. The channels double from stage to stage, up to the width."""

    def __init__(self, channels: int, width: int, patch: int, depth: int, *, full_resolution: bool = False) -> None:
        super().__init__()
        factors = _prime_factors(patch) or [1]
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
        # The faster layout for convolutions. `contiguous` would leave an image with one channel as it is.
        return super().forward(images.clone(memory_format=torch.channels_last))


def _activation(channels: int) -> list[nn.Module]:
    # Not batch norm, which would make a result depend on the batch and on the number of devices.
    return [nn.GroupNorm(1, channels), nn.GELU()]


def _prime_factors(number: int) -> list[int]:
    if number == 1:
        return []
    factor = next(divisor for divisor in range(2, number + 1) if number % divisor == 0)
    return [factor, *_prime_factors(number // factor)]
