"""Fits each trained mixer to its counterpart in a teacher, on the teacher's own inputs. No activation is stored."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from triptych.core.stack import MixerBranch


def trained_mixers(network: nn.Module) -> dict[str, MixerBranch]:
    branches = {name: part for name, part in network.named_modules() if isinstance(part, MixerBranch)}
    return {name: part for name, part in branches.items() if any(weight.requires_grad for weight in part.parameters())}


def layer_error(student: nn.Module, teacher: nn.Module, run_teacher: Callable[[], object]) -> Tensor:
    """Gives the mean over layers, examples and tokens of the squared error, as a share of the residual stream's.

    The next norm divides by the stream's size, so that share is what later layers see. It also keeps the few tokens
    with huge activations from deciding the fit.
    """
    mixers, calls = trained_mixers(student), dict[str, tuple[Any, Tensor]]()

    def record(name: str, _: nn.Module, inputs: Any, output: Tensor) -> None:
        calls[name] = inputs, output

    with ExitStack() as hooks:
        for name in mixers:
            hooks.enter_context(teacher.get_submodule(name).register_forward_hook(partial(record, name)))
        run_teacher()
    errors = []
    for name, ((x, visibility, _), wanted) in calls.items():
        squares = (mixers[name](x, visibility, None).float() - wanted).square().sum(-1)
        shares = squares / (x.float() + wanted).square().sum(-1).clamp(min=1e-12)
        is_real = torch.ones_like(shares) if visibility.key_mask is None else visibility.key_mask.float()
        errors.append(((shares * is_real).sum(1) / is_real.sum(1).clamp(min=1)).mean())
    return torch.stack(errors).mean()
