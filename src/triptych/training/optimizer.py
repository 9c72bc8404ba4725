"""The optimiser, its groups of weights and its schedule."""

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from triptych._support.private_api import lerp_all, norm_of_all
from triptych.core import Block
from triptych.errors import InputError, require
from triptych.training.acceleration import gather
from triptych.training.fine_tuning import depths, may_be_new
from triptych.training.muon import Muon
from triptych.training.task_config import OptimizerConfig


def build_optimizer(
    network: nn.Module,
    config: OptimizerConfig,
    others: Mapping[str, nn.Parameter] | None = None,
    *,
    fused: bool = False,
    bf16: bool = False,
    is_pretrained: bool = False,
    new_parts: Sequence[str] = (),
) -> Optimizer:
    """Builds the optimiser. A group's `lr_scale` multiplies the schedule's rate, and is highest in the first.

    `others` are weights beside the network, such as a head that a subclass has added.
    """
    kind = config.find_class(Optimizer) if config.source else None
    uses_muon = issubclass(kind, torch.optim.Muon) if kind else config.name == "muon"
    # torch's own Muon takes no convolutions.
    for_muon = {matrix for matrix in _hidden_matrices(network) if uses_muon and (matrix.ndim == 2 or not kind)}
    scales = _rate_scales(network, config, is_pretrained, new_parts)
    members: dict[tuple[float, bool, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in [*network.named_parameters(), *(others or {}).items()]:
        if parameter.requires_grad:
            is_matrix = name.endswith("weight") and parameter.ndim > 1
            scale, is_muon = scales.get(name, 1.0), parameter in for_muon
            if is_muon and config.muon_lr is not None and (may_be_new(name, new_parts) or not is_pretrained):
                scale *= config.muon_lr / config.lr
            members[scale, is_matrix, is_muon].append(parameter)
    groups: list[dict[str, Any]] = []
    muon_groups: list[dict[str, Any]] = []
    for scale, is_matrix, is_muon in sorted(members, reverse=True):
        group = {"params": members[scale, is_matrix, is_muon], "weight_decay": config.weight_decay * is_matrix}
        (muon_groups if is_muon else groups).append(group | {"lr": scale * config.lr, "lr_scale": scale})
    if kind and not uses_muon:
        return _from_source(kind, config, groups)
    adamw = torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.epsilon, fused=fused or None)
    if not muon_groups:
        return adamw
    return Combined(adamw, _from_source(kind, config, muon_groups) if kind else Muon(muon_groups, bf16=bf16))


def takes(kind: type, argument: str) -> bool:
    """Also by way of **kwargs to a base class. Adafactor's `eps` is a pair, and so is not the config's number."""
    parameters = inspect.signature(kind).parameters
    if found := parameters.get(argument):
        return not (argument == "eps" and isinstance(found.default, tuple))
    passes_on = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return passes_on and any(takes(base, argument) for base in kind.__bases__ if issubclass(base, Optimizer))


def _from_source(kind: type[Optimizer], config: OptimizerConfig, groups: list[dict[str, Any]]) -> Optimizer:
    require(kind is not torch.optim.SparseAdam, "SparseAdam needs sparse gradients, and no layer here has: use Adam.")
    for name in config.args.keys() & {"lr", "weight_decay"}:
        raise InputError(f"Set model.optimizer.{name}, and not model.optimizer.args.{name}.")
    if not takes(kind, "weight_decay"):  # Groups that differ in nothing else are joined, since LBFGS takes only one.
        by_scale = itertools.groupby(groups, lambda group: group["lr_scale"])
        joined = {scale: [weight for group in same for weight in group["params"]] for scale, same in by_scale}
        groups = [{"params": weights, "lr": scale * config.lr, "lr_scale": scale} for scale, weights in joined.items()]
    shared: dict[str, Any] = {"betas": config.betas, "eps": config.epsilon}
    shared = {name: value for name, value in shared.items() if takes(kind, name)}
    try:
        return config.build(Optimizer, groups, lr=config.lr, **shared)
    except (TypeError, ValueError) as error:
        raise InputError(f"model.optimizer.source: {error}") from error


def _hidden_matrices(network: nn.Module) -> set[torch.Tensor]:
    """Finds the matrices that neither read the input nor write the output. Outside blocks, a module names its own."""
    matrices: set[torch.Tensor] = set()
    for module in network.modules():
        if isinstance(module, Block):
            matrices |= {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)}
        elif own := getattr(module, "hidden_matrices", None):
            matrices |= set(own())
    return matrices


def _rate_scales(
    network: nn.Module, config: OptimizerConfig, is_pretrained: bool, new_parts: Sequence[str]
) -> dict[str, float]:
    depth = depths(network)
    top, slower = max(depth.values()), config.pretrained_rate / config.lr if is_pretrained and config.lr else 1.0
    return {
        name: 1.0 if may_be_new(name, new_parts) else slower * config.layer_decay ** (top - depth[name])
        for name in depth
    }


def learning_rate(config: OptimizerConfig, step: int, total_steps: float) -> float:
    """Gives the rate of optimiser step `step`, counted from 0. It has no state, so there is none to resume."""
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


class Combined(Optimizer):
    """Presents several optimisers as one, since Lightning clips and accumulates only for one."""

    def __init__(self, *optimizers: Optimizer) -> None:
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})
        self.optimizers = optimizers

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = iter(self.param_groups)
        for optimizer in self.optimizers:
            # Loading a checkpoint replaces the groups and the state, so they are handed on each time.
            optimizer.param_groups = list(itertools.islice(groups, len(optimizer.param_groups)))
            optimizer.state = self.state
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # torch's wraps this loop for its profiler and compiler, and those wrappers take longer than the loop.
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None


def set_rates(optimizer: Optimizer, config: OptimizerConfig, step: int, total: float) -> None:
    """Applies the schedule. An optimiser that the user has built has no `lr_scale`, and keeps its rates."""
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            group["lr"] = group["lr_scale"] * learning_rate(config, step, total)


def clip_gradients(optimizer: Optimizer, limit: float | None, algorithm: str | None) -> Tensor:
    """Clips, and returns the norm before that. Lightning's clipping returns none, and refuses fused AdamW in bf16."""
    parameters = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    gradients = [parameter.grad for parameter in parameters]
    norm = gather(norm_of_all(gradients)) if gradients else torch.zeros(())
    if limit and algorithm == "value":
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
    elif limit:
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    return norm


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, step: int) -> None:
    """Moves an exponential moving average towards the network. Sharded weights are averaged shard by shard."""
    # Without this warm-up, the average of a short run would be mostly its random start.
    lerp_all(list(average.parameters()), list(network.parameters()), 1 - min(decay, step / (step + 9)))
    for averaged, current in zip(average.buffers(), network.buffers(), strict=True):
        averaged.copy_(current)
