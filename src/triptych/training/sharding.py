"""FSDP2 and activation checkpointing, applied to a model from outside."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from triptych.core import Block


def checkpoint_activations(network: nn.Module) -> None:
    """Recomputes each block's activations in the backward pass instead of keeping them. Weight names stay the same."""
    for block in _blocks(network):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]


def shard(network: nn.Module, mesh: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    for module in [*_blocks(network), network]:
        fully_shard(module, mesh=mesh)


def whole_weights(network: nn.Module) -> dict[str, Tensor]:
    """Every rank must call this: it gathers the shards."""
    return {name: whole(tensor) for name, tensor in network.state_dict().items()}


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def share_of(tensor: Tensor, like: Any) -> Tensor:
    """Of a tensor that every rank has whole, the part that this rank holds of `like`."""
    if not hasattr(like, "full_tensor"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def number_parameters_as_module_does(state: dict[str, Any], groups: list[dict[str, Any]], module: nn.Module) -> None:
    """Renumbers an optimiser's saved state in the order of `module.parameters()`.

    torch numbers group by group, and loads any numbering. FSDP2 assumes this one, so with it a checkpoint suits both.
    """
    place = {parameter: number for number, parameter in enumerate(module.parameters())}
    renumbered: dict[int, int] = {}
    for saved, live in zip(state["param_groups"], groups, strict=True):
        renumbered.update(zip(saved["params"], (place[parameter] for parameter in live["params"]), strict=True))
        saved["params"] = [renumbered[number] for number in saved["params"]]
    state["state"] = {renumbered[number]: value for number, value in state["state"].items()}


def _blocks(network: nn.Module) -> list[Block]:
    return [module for module in network.modules() if isinstance(module, Block)]
