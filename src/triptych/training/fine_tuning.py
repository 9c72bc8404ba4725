"""Which of a network's weights train, and how fast, by how far they are from its input."""

import re
from typing import Literal

from torch import nn

from triptych.errors import require
from triptych.pretrained.adaptation import may_be_new


def depths(network: nn.Module) -> dict[str, int]:
    """By weight: 0 in the input adapter, i + 1 in any stack's block i, and one more than the deepest above those."""
    blocks = {name: re.search(r"\bblocks\.(\d+)\.", name) for name, _ in network.named_parameters()}
    top = max((int(block[1]) for block in blocks.values() if block), default=0) + 2
    return {
        name: int(block[1]) + 1 if block else 0 if re.search(r"\bembedding[._]", name) else top
        for name, block in blocks.items()
    }


def freeze(network: nn.Module, layers: int | Literal["all"] | None) -> None:
    """Holds the input adapter and the lowest `layers` blocks still or, with "all", everything but what may be new."""
    if layers is None:
        return
    depth = depths(network)
    blocks = max(depth[name] for name in depth if "blocks." in name)
    require(layers == "all" or 0 <= layers <= blocks, f"model.frozen_layers must be from 0 to {blocks}, or all.")
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(may_be_new(name) or (layers != "all" and depth[name] > layers))
    require(
        any(parameter.requires_grad for parameter in network.parameters()),
        f"model.frozen_layers {layers} leaves nothing to train, since this model has no head: freeze fewer.",
    )
