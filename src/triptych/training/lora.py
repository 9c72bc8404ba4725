"""LoRA (Hu et al., 2022): pretrained weights stay as they are, and a product of two thin matrices is added to each."""

import hashlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from triptych.core import Block
from triptych.core.parts import Dropout, Linear, own_random_stream
from triptych.errors import require
from triptych.training.task_config import LoraConfig


class Adapter(nn.Module):
    def __init__(self, inputs: int, outputs: int, config: LoraConfig) -> None:
        super().__init__()
        assert config.rank
        self.scale = config.alpha / config.rank if config.alpha else 2.0
        self.dropout = Dropout(config.dropout)
        self.down, self.up = nn.Linear(inputs, config.rank, bias=False), nn.Linear(config.rank, outputs, bias=False)
        nn.init.zeros_(
            self.up.weight
        )  # The adapter adds nothing at first, so training starts from the pretrained function.

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(self.dropout(x)) * self.scale)


class AdaptedLinear(Linear):
    """A linear layer with an adapter. The layer's own weights keep their names."""

    lora: Adapter

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.lora(x)


def add_adapters(network: nn.Module, config: LoraConfig, is_new: Callable[[str], bool]) -> None:
    """Adapts the blocks' pretrained linear layers that are not frozen. Then only adapters and new parts train."""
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
    """Adds each adapter into its layer's weight. The sum is taken in fp64, so it is the same on every device."""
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
