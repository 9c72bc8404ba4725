"""Gives a variant as many parameters as the baseline has, by resizing its feed-forward layers."""

import torch
from torch import nn

from triptych.data.loader import PlannedData
from triptych.runs.config import Config

TOLERANCE = 0.02


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def is_matched(parameters: int, target: int) -> bool:
    return abs(parameters - target) <= TOLERANCE * target


def matched(config: Config, data: PlannedData, target: int) -> Config | None:
    """Resizes the feed-forward layers to reach `target` parameters. Returns None if that is needless or impossible."""

    def parameters(size: int) -> int:
        with torch.device("meta"):
            return count_parameters(config.with_core(feedforward=size).build_module(data))

    size = config.core.feedforward or 4 * config.core.width
    if is_matched(count := parameters(size), target):
        return None
    per_unit = (parameters(2 * size) - count) / size  # A layer of the user's may ignore the size.
    best = max(1, size + round((target - count) / per_unit)) if per_unit else size
    return config.with_core(feedforward=best) if is_matched(count + round((best - size) * per_unit), target) else None
