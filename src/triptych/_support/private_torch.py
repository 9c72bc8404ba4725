"""Holds the uses of torch's private API that need no Lightning. tests/test_private_api.py fails when one changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves


def is_transformed() -> bool:
    """Tells whether something records or rewrites torch's operators: a mode, a trace, `torch.func` or forward AD."""
    if torch._C._len_torch_dispatch_stack():
        return not all(isinstance(mode, OnAllocation) for mode in _get_current_dispatch_mode_stack())
    return (
        torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


class OnAllocation(TorchDispatchMode):
    """Calls `tell` with each storage that an operator allocates, in backward passes too. A view allocates none."""

    def __init__(self, tell: Callable[[torch.UntypedStorage], None]) -> None:
        super().__init__()
        self.tell = tell

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(values: Any) -> dict[int, torch.UntypedStorage]:
            found = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor))
            return {storage.data_ptr(): storage for storage in found}

        given, result = storages([args, kwargs]), func(*args, **(kwargs or {}))
        for address, storage in storages(result).items():
            if address not in given:
                self.tell(storage)
        return result


def has_storage(x: Tensor) -> bool:
    """A gradient has none if `autograd.grad` was asked for a batch of them."""
    return torch._C._has_storage(x)


def has_hooks(module: nn.Module) -> bool:
    """Tells whether anything watches or changes the module's calls."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _has_any_global_hook() or "forward" in vars(module))


def is_untouched(module: nn.Module, children: dict[str, nn.Module]) -> bool:
    """Tells whether `module` still has these children, and none has a hook."""
    present = module._modules
    return all(present.get(name) is child and not has_hooks(child) for name, child in children.items())


@contextmanager
def compiling_a_kernel(most_graphs: int) -> Iterator[None]:
    """Allows a function many graphs, and compiles Python's floats as constants.

    With a symbolic float in a score_mod, torch 2.14 can lose the gradient of a tensor that the function captures.
    """
    from torch._dynamo import config

    with config.patch(recompile_limit=most_graphs, specialize_float=True):
        yield


def is_compilers_error(error: Exception) -> bool:
    from torch._dynamo import exc

    return isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit)
