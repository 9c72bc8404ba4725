"""Reads and replaces a network's activations by name, through hooks that exist only inside the context."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triptych.core import Block, Mixer
from triptych.core.steps import step_output
from triptych.errors import InputError, listing, require

Replacement = float | Tensor | Callable[[Tensor], Tensor | None]


class Site(NamedTuple):
    module: nn.Module
    is_input: bool = False


def named_blocks(network: nn.Module) -> dict[str, Block]:
    """Returns the network's blocks, under names such as decoder.3."""
    found = {name: module for name, module in network.named_modules() if isinstance(module, Block)}
    require(found, f"{type(network).__name__} is not built from Triptych's blocks, so its activations have no names.")
    short = {re.sub(r"\.?\bblocks\b", "", name): block for name, block in found.items()}
    return {block.kind + name if name[:1] in ("", ".") else name: block for name, block in short.items()}


def activation_sites(network: nn.Module) -> dict[str, Site]:
    """Maps the name of every activation to the place of its hook, in the order in which a block computes them."""
    sites = {}
    for name, block in named_blocks(network).items():
        sites[f"{name}.residual_pre"] = Site(block, is_input=True)
        for prefix, branch in (("", block.self_attention), ("cross_", block.cross_attention)):
            if branch is not None:
                steps = [getattr(part, "step", None) for part in branch.modules() if isinstance(part, Mixer)]
                if len(modules := [step for step in steps if isinstance(step, nn.Module)]) == 1:
                    sites[f"{name}.{prefix}heads"] = Site(modules[0])
                sites[f"{name}.{prefix}attention"] = Site(branch.after)
        sites[f"{name}.residual_mid"] = Site(block.residual_mid)
        sites[f"{name}.feedforward"] = Site(block.feedforward.after)
        sites[f"{name}.residual_post"] = Site(block)
    return sites


@contextmanager
def intervening(
    network: nn.Module,
    read: str | Iterable[str] = (),
    replace: Mapping[str, Replacement] | None = None,
    *,
    sites: dict[str, Site] | None = None,
) -> Iterator[dict[str, list[Tensor]]]:
    """Yields the activations named in `read`, after any replacement, as one tensor a call. A name may hold a `*`.

    The names are those of the network's blocks, unless the caller gives `sites` of its own.
    """
    sites = sites or activation_sites(network)
    seen: dict[str, list[Tensor]] = {}

    def keep(name: str, head: int | None, activation: Tensor) -> Tensor:
        label = name if head is None else f"{name}.{head}"
        seen.setdefault(label, []).append(activation if head is None else _head(name, head, activation))
        return activation

    with ExitStack() as hooks:
        for pattern, new in (replace or {}).items():
            for name, head in _matches(pattern, sites):
                hooks.enter_context(_hook(sites[name], partial(_replaced, name, head, new)))
        patterns = [read] if isinstance(read, str) else read
        for name, head in dict.fromkeys(match for pattern in patterns for match in _matches(pattern, sites)):
            hooks.enter_context(_hook(sites[name], partial(keep, name, head)))
        yield seen


def _matches(pattern: str, sites: dict[str, Site]) -> list[tuple[str, int | None]]:
    one_head = re.fullmatch(r"(.*heads)\.(\d+)", pattern)
    whole, head = (one_head[1], int(one_head[2])) if one_head else (pattern.replace("heads.*", "heads"), None)
    if found := [(name, head) for name in sites if fnmatchcase(name, whole)]:
        return found
    blocks, parts = (list(dict.fromkeys(name.rpartition(".")[side] for name in sites)) for side in (0, 2))
    raise InputError(
        f"No activation is named {pattern!r}. A name is a block, from {blocks[0]} to {blocks[-1]}, and one of "
        f"{listing(parts)}. One head is named as in {blocks[0]}.heads.0."
    )


def _hook(site: Site, change: Callable[[Tensor], Tensor]) -> Any:
    def before(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return change(inputs[0]), *inputs[1:]

    def after(_module: nn.Module, _inputs: Any, result: Any) -> Any:
        output = change(step_output(result))
        return (output, *result[1:]) if isinstance(result, tuple) else output

    return site.module.register_forward_pre_hook(before) if site.is_input else site.module.register_forward_hook(after)


def _head(name: str, head: int, heads: Tensor) -> Tensor:
    require(head < heads.shape[1], f"{name} has no head {head}: they are 0 to {heads.shape[1] - 1}.")
    return heads[:, head]


def _replaced(name: str, head: int | None, new: Replacement, activation: Tensor) -> Tensor:
    old = activation if head is None else _head(name, head, activation)
    if callable(new):
        # The function gets a copy, so it may edit in place, and need not return it.
        returned = new(copy := old.clone())
        new = copy if returned is None else returned
        # An edit such as `x[:, 1].zero_()` returns its slice, which must not be spread over the whole.
        require(
            getattr(new, "shape", None) == old.shape,
            f"A function for {name} must return nothing, or a tensor of the shape it gets, {tuple(old.shape)}.",
        )
    require(isinstance(new, int | float | Tensor), f"Replace {name} with a number, a tensor or a function of it.")
    value = torch.as_tensor(new).to(old)
    sizes = zip(value.shape[::-1], old.shape[::-1], strict=False)
    fits = value.ndim <= old.ndim and all(given in (1, needed) for given, needed in sizes)
    require(fits, f"{name} has the shape {tuple(old.shape)} in this call, and its replacement {tuple(value.shape)}.")
    value = value.expand_as(old).contiguous()
    return value if head is None else activation.select_scatter(value, 1, head)
