"""Speed and memory, applied to a model from outside: compiling, TF32, activation checkpointing and FSDP2."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from triptych._support.allocator import keep_all_freed_memory, release_freed_memory
from triptych._support.hardware import tf32
from triptych._support.private_api import is_accumulating
from triptych.core import Block

_BATCHES_BETWEEN_RELEASES = 50


def compile_training(model: nn.Module, **options: Any) -> None:
    """Compiles the forward pass of training alone, so that decoding and attention's hooks stay eager."""
    eager, compiled = model.forward, torch.compile(model.forward, **options)
    model.forward = lambda *inputs, **named: (compiled if model.training else eager)(*inputs, **named)  # type: ignore[method-assign]


class TensorFloat32(Callback):
    """Lets a CUDA GPU keep only ten bits of mantissa in fp32 products and convolutions, in training steps alone."""

    def __init__(self, allowed: bool) -> None:
        self.allowed, self._step = allowed, ExitStack()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._step.enter_context(tf32(self.allowed))

    def on_train_batch_end(self, *arguments: Any, **options: Any) -> None:
        self._step.close()

    def on_validation_batch_start(self, *arguments: Any, **options: Any) -> None:
        self._step.enter_context(tf32(False))

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_exception = on_train_batch_end


def checkpoint_activations(network: nn.Module) -> None:
    """Recomputes each block's activations in the backward pass instead of keeping them. Weight names stay the same."""
    for block in _blocks(network):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]


def shard(network: nn.Module, mesh: Any, *, bf16: bool = False) -> None:
    """With `bf16`, blocks are gathered and run in it. Shards, gradient sums, embeddings and heads stay in fp32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not any(True for _ in network.parameters()):
        return
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)
    for block in _blocks(network):
        # FSDP2 does not cast buffers, and a user's batch norm would refuse weights of another type than its own.
        is_mixed = bf16 and not any(buffer.is_floating_point() for buffer in block.buffers())
        fully_shard(block, mesh=mesh, mp_policy=mixed if is_mixed else MixedPrecisionPolicy())
    fully_shard(network, mesh=mesh)


class ReduceOncePerStep(Callback):
    """Lightning holds back the gradients of accumulated batches under DDP, but not under FSDP2."""

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        for part in module.children():
            if hasattr(part, "set_requires_gradient_sync"):
                part.set_requires_gradient_sync(not is_accumulating(trainer))


def gather_weights(network: nn.Module) -> dict[str, Tensor]:
    """Every rank must call this: it gathers the shards."""
    return {name: gather(tensor) for name, tensor in network.state_dict().items()}


def without_weights(network: nn.Module) -> nn.Module:
    """Makes a copy whose parameters take no memory, to load a state into later."""
    empty = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in network.parameters()}
    copied = copy.deepcopy(network, empty)
    for part in copied.modules():
        if getattr(vars(part).get("forward"), "__module__", None) == __name__:  # It would call the original.
            del part.forward
    return copied


def gather(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_of(tensor: Tensor, like: Any) -> Tensor:
    """Cuts a tensor that every rank has whole down to the shard that this rank holds of `like`."""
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


class ReuseMemory(Callback):
    """Hands the CPU's free pages back now and then, since batches of ever-changing shapes fragment the heap."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        keep_all_freed_memory()

    def on_test_start(self, trainer: Trainer, module: Any) -> None:
        keep_all_freed_memory()  # A resumed run may have had nothing left to train.

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % _BATCHES_BETWEEN_RELEASES == 0:
            release_freed_memory()

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        release_freed_memory()

    on_test_batch_end = on_validation_batch_end
