"""A module's network once it is compiled, checkpointed or sharded, and the way back to a plain copy."""

import copy
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from triptych.models.predictor import plain_attributes
from triptych.training import acceleration
from triptych.training.lora import merge_adapters


class Accelerated:
    def __init__(self, module: Any) -> None:
        self.module = module
        self._skeleton: nn.Module | None = None
        """The network as it was built, without its weights."""
        self._applied_to: int | None = None
        self._is_sharded = False

    def is_new_network(self) -> bool:
        """A script may put in another network between two fits."""
        return self._applied_to != id(self.module.network)

    def apply(self) -> None:
        module, config = self.module, self.module.config
        if self.is_new_network():
            self._applied_to, self._skeleton = id(module.network), acceleration.without_weights(module.network)
            if config.activation_checkpointing:
                acceleration.checkpoint_activations(module.network)
            if config.compile:
                for part in module.parts:
                    acceleration.compile_training(part.network)
        if module.device_mesh is not None and not self._is_sharded:
            self._is_sharded = True
            bf16 = module.trainer.precision == "bf16-mixed"
            for part in module.children():
                acceleration.shard(part, module.device_mesh["data_parallel"], bf16=bf16)

    def callbacks(self) -> list[Callback]:
        strategy, config, callbacks = self.module.trainer.strategy, self.module.config, list[Callback]()
        if strategy.root_device.type == "cuda":
            callbacks.append(acceleration.TensorFloat32(config.tf32))
        if isinstance(strategy, ModelParallelStrategy) and config.fsdp_reduce_once:
            callbacks.append(acceleration.ReduceOncePerStep())
        return callbacks

    @property
    def network_name(self) -> str:
        """The name of its class, which FSDP2 replaces."""
        return type(self.module.network if self._skeleton is None else self._skeleton).__qualname__

    def whole_network(self, *, copied: bool) -> nn.Module:
        """Gives the weights to evaluate, unsharded and in fp32. Unless `copied`, they may be the module's own."""
        module = self.module
        network = module.network if module.average is None else module.average
        if not (copied or self._is_sharded or next(network.parameters()).dtype != torch.float32):
            return network
        # Ranks take different numbers of decoding steps, so they cannot gather shards as they go.
        weights = {name: weight.clone() for name, weight in acceleration.gather_weights(network).items()}
        network = self._empty_copy()
        network.load_state_dict(weights, assign=True)
        merge_adapters(network := network.to(module.device, torch.float32).eval())
        return network

    def _empty_copy(self) -> nn.Module:
        current = self.module.network
        if self._skeleton is None or (not self._is_sharded and _classes(self._skeleton) != _classes(current)):
            self._skeleton = acceleration.without_weights(current)
        network = copy.deepcopy(self._skeleton)
        for name, part in current.named_modules():
            vars(network.get_submodule(name)).update(plain_attributes(part))
        return network


def _classes(network: nn.Module) -> list[tuple[str, type]]:
    return [(name, type(part)) for name, part in network.named_modules()]
