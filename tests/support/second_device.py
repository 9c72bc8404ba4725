"""Registers a device of its own, which computes on the CPU but, like a GPU, refuses to mix its tensors with the CPU's.

torch cannot forget a device, so import this only in a process of its own.
"""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

CPU, NAME = torch.device("cpu"), "second"
_MAY_MIX = (torch.ops.aten.copy_.default, torch.ops.aten.index.Tensor)


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        x = torch.Tensor._make_wrapper_subclass(cls, held.shape, **layout, device=f"{NAME}:0")
        x.held = held
        return x

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **(kwargs or {}))


def _compute(operator, *args, **kwargs):
    tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
    if operator not in _MAY_MIX and any(x.ndim and not isinstance(x, OnDevice) for x in tensors):
        raise RuntimeError(f"Expected all tensors of {operator} to be on the same device.")

    def on_cpu(x):
        # Setting `data` to another dtype changes only the wrapper.
        return x.held.to(x.dtype) if isinstance(x, OnDevice) else CPU if isinstance(x, torch.device) else x

    result = operator(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
    if operator._schema.is_mutable:
        return kwargs.get("out", args[0])
    return result if kwargs.get("device") == CPU else tree_map_only(torch.Tensor, OnDevice, result)


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
_aten, _all = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _name in ("empty.memory_format", "empty_strided.default", "arange.default", "arange.start", "arange.start_step"):
    _packet, _overload = _name.split(".")
    _operator = getattr(getattr(torch.ops.aten, _packet), _overload)
    _aten.impl(
        _operator, lambda *args, _operator=_operator, **kwargs: _compute(_operator, *args, **kwargs), "PrivateUse1"
    )
_all.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
