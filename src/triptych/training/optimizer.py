import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from triptych.core import Block
from triptych.errors import require, require_range
from triptych.models.convolutional_stem import ConvolutionalStem
from triptych.pretrained.adaptation import may_be_new
from triptych.training.fine_tuning import depths
from triptych.training.muon import MuonWithAdamW

_HIGHEST_PRETRAINED_RATE = 1e-4


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimiser and its schedule."""

    name: Literal["adamw", "muon"] = "adamw"
    """muon trains the blocks' matrices and a stem's inner convolutions with Muon, and the rest with AdamW."""
    muon_lr: float | None = None
    """Peak learning rate of Muon. Default: lr. Pretrained weights follow pretrained_lr instead."""
    lr: float = 1e-3
    """Peak learning rate."""
    pretrained_lr: float | None = None
    """Peak learning rate of weights from model.pretrained. The head keeps lr. Default: lr, but at most 1e-4."""
    layer_decay: float = 1.0
    """Each block learns at this share of the rate of the one above it, and the embeddings at this share again."""
    weight_decay: float = 0.05
    """Applies to the weights of linear, convolution and embedding layers, never to norms or biases."""
    betas: tuple[float, float] = (0.9, 0.98)
    epsilon: float = 1e-8
    """AdamW moves a weight less once its gradient is below this."""
    schedule: Literal["cosine", "inverse_sqrt", "wsd", "constant"] = "cosine"
    """What the rate does after warm-up. wsd holds it, and then lets it fall linearly."""
    decay: float = 0.3
    """The share of all steps over which wsd falls."""
    warmup: float = 0.05
    """Below 1, a share of all steps; from 1, a number of steps."""
    average_decay: float | None = None
    """Keep a moving average of the weights with this decay, such as 0.999, and evaluate and save that."""

    def __post_init__(self) -> None:
        require_range(self, "model.optimizer.", "lr", "muon_lr", "pretrained_lr", "weight_decay", "warmup", low=0)
        require_range(self, "model.optimizer.", "average_decay", "decay", "layer_decay", low=0, high=1)
        for name in ("muon_lr", "pretrained_lr"):
            require(getattr(self, name) is None or self.lr, f"model.optimizer.{name} needs an lr above 0.")
        require(self.epsilon > 0, "model.optimizer.epsilon must be above 0.")
        require(all(0 <= beta < 1 for beta in self.betas), "model.optimizer.betas must be from 0 to below 1.")

    @property
    def pretrained_rate(self) -> float:
        return min(self.lr, _HIGHEST_PRETRAINED_RATE) if self.pretrained_lr is None else self.pretrained_lr

    @property
    def needs_total_steps(self) -> bool:
        return self.schedule in ("cosine", "wsd") or 0 < self.warmup < 1


def build_optimizer(
    network: nn.Module, config: OptimizerConfig, *, fused: bool = False, is_pretrained: bool = False
) -> torch.optim.Optimizer:
    """Each group's `lr_scale` is what the schedule's rate is multiplied by. The first group has the highest."""
    for_muon = _hidden_matrices(network) if config.name == "muon" else set()
    scales = _rate_scales(network, config, is_pretrained)
    members: dict[tuple[float, bool, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_matrix = name.endswith("weight") and parameter.ndim > 1
            scale, is_muon = scales[name], parameter in for_muon
            if is_muon and config.muon_lr is not None and (may_be_new(name) or not is_pretrained):
                scale *= config.muon_lr / config.lr
            members[scale, is_matrix, is_muon].append(parameter)
    adamw_groups: list[dict[str, Any]] = []
    muon_groups: list[dict[str, Any]] = []
    for scale, is_matrix, is_muon in sorted(members, reverse=True):
        group = {"params": members[scale, is_matrix, is_muon], "weight_decay": config.weight_decay * is_matrix}
        (muon_groups if is_muon else adamw_groups).append(group | {"lr": scale * config.lr, "lr_scale": scale})
    adamw = torch.optim.AdamW(adamw_groups, lr=config.lr, betas=config.betas, eps=config.epsilon, fused=fused or None)
    return MuonWithAdamW(muon_groups, adamw) if muon_groups else adamw


def _hidden_matrices(network: nn.Module) -> set[torch.Tensor]:
    """Those that neither read the input nor write the output."""
    matrices: set[torch.Tensor] = set()
    for module in network.modules():
        if isinstance(module, Block):
            matrices |= {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)}
        elif isinstance(module, ConvolutionalStem):
            matrices |= set([layer.weight for layer in module.modules() if isinstance(layer, nn.Conv2d)][1:])
    return matrices


def _rate_scales(network: nn.Module, config: OptimizerConfig, is_pretrained: bool) -> dict[str, float]:
    depth = depths(network)
    top, slower = max(depth.values()), config.pretrained_rate / config.lr if is_pretrained and config.lr else 1.0
    return {name: 1.0 if may_be_new(name) else slower * config.layer_decay ** (top - depth[name]) for name in depth}


def learning_rate(config: OptimizerConfig, step: int, total_steps: float) -> float:
    """The rate of optimiser step `step`, counted from 0. It has no state, so there is none to resume."""
    warmup = max(1, round(config.warmup * total_steps if 0 < config.warmup < 1 else config.warmup))
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "inverse_sqrt":
        return config.lr * math.sqrt(warmup / (step + 1))
    if config.schedule == "wsd":
        return config.lr * min(1, max(0, total_steps - step) / max(1, config.decay * total_steps))
    if config.schedule == "cosine":
        return config.lr * (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, total_steps - warmup)))) / 2
    return config.lr
