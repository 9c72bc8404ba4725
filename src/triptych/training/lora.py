"""LoRA (Hu et al., 2022): pretrained weights stay as they are, and a product of two thin matrices is added to each."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from triptych.core import Block
from triptych.core.parts import Dropout, Linear, own_random_stream
from triptych.errors import require, require_range

Target = Literal["query", "key", "value", "output", "feedforward"]


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """Train adapters, and leave the weights of model.pretrained as they are."""

    rank: int | None = None
    """Of each adapter, such as 8. Default: no LoRA."""
    alpha: float | None = None
    """An adapter's output is multiplied by alpha / rank. Default: twice the rank."""
    dropout: float = 0.0
    """On each adapter's input."""
    targets: list[Target] | None = None
    """Some of attention's four projections, and both feed-forward matrices. Default: every linear layer of a block."""

    def __post_init__(self) -> None:
        require_range(self, "model.lora.", "rank", low=1, high=4096)
        require_range(self, "model.lora.", "alpha", low=1e-6, high=1e6)
        require_range(self, "model.lora.", "dropout", low=0, high=0.99)


class Adapter(nn.Module):
    def __init__(self, inputs: int, outputs: int, config: LoraConfig) -> None:
        super().__init__()
        assert config.rank
        self.scale = config.alpha / config.rank if config.alpha else 2.0
        self.dropout = Dropout(config.dropout)
        self.down, self.up = nn.Linear(inputs, config.rank, bias=False), nn.Linear(config.rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)  # So training starts from the pretrained function.

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(self.dropout(x)) * self.scale)


class AdaptedLinear(Linear):
    """Its own weights keep their names."""

    lora: Adapter

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.lora(x)


def add_adapters(network: nn.Module, config: LoraConfig, is_new: Callable[[str], bool]) -> None:
    """To the blocks' pretrained linear layers that are not frozen. Afterwards only adapters and new parts train."""
    layers = {
        f"{prefix}.{name}": layer
        for prefix, block in network.named_modules()
        if isinstance(block, Block)
        for name, layer in block.named_modules()
        if type(layer) is Linear and layer.weight.requires_grad and _is_target(name, config)
    }
    layers = {name: layer for name, layer in layers.items() if not is_new(f"{name}.weight")}
    require(layers, "model.lora finds no layer to adapt: check model.lora.targets and model.frozen_layers.")
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(is_new(name))
    with own_random_stream("lora"):
        for layer in layers.values():
            layer.__class__, layer.lora = AdaptedLinear, Adapter(layer.in_features, layer.out_features, config)


def _is_target(name: str, config: LoraConfig) -> bool:
    kind = "feedforward" if name.startswith("feedforward.") else name.rpartition(".")[2]
    return config.targets is None or kind in config.targets


@torch.no_grad()
def merge_adapters(network: nn.Module) -> None:
    """In place. The sum is taken in fp64, so that it is the same on every device."""
    for layer in [part for part in network.modules() if isinstance(part, AdaptedLinear)]:
        up, down = (part.weight.cpu().double() for part in (layer.lora.up, layer.lora.down))
        layer.weight.copy_(torch.addmm(layer.weight.cpu().double(), up, down, alpha=layer.lora.scale).float())
        del layer.lora
        layer.__class__ = Linear  # type: ignore[assignment]


def digest_of(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
