"""Has Inductor write its GPU kernels for FlexAttention, and checks them under Triton's interpreter.

TRITON_INTERPRET=1 python -m tests.support.interpreted_flex
"""

import importlib
import inspect
import json
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch._inductor import config, graph, scheduler
from torch._inductor.runtime import triton_helpers
from torch.nn.attention import flex_attention
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.fast_kernels import Learned
from triptych.core import CoreConfig, Visibility
from triptych.core.kernels.cuda import flex, gate
from triptych.core.mixers.forgetting import GatesBetween
from triptych.core.positions import LearnedBias


def without_cpu_branch(function):
    code = function.__code__
    function.__code__ = code.replace(co_consts=tuple("none" if value == "cpu" else value for value in code.co_consts))


def compile_as_for_a_gpu():
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    config.cpu_backend, config.compile_threads, config.force_disable_caches = "triton", 1, True
    _triton.has_triton = scheduler.has_triton = lambda: True
    graph.GraphLowering.is_unspec_arg = lambda self, name: False  # It would pass a CPU's scalar tensors as numbers.
    importlib.import_module("torch._inductor.lowering")
    lowering = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    without_cpu_branch(inspect.unwrap(lowering.flex_attention))
    without_cpu_branch(flex_attention._apply_kernel_options)
    flex_attention._validate_device = lambda *tensors: None
    # The interpreter lacks CUDA's library of functions.
    triton_helpers.libdevice = SimpleNamespace(tanh=lambda x: 2 * tl.sigmoid(2 * x) - 1)


if __name__ == "__main__":
    compile_as_for_a_gpu()
    gate.is_on_gpu = lambda x: True
    torch.manual_seed(0)
    core = CoreConfig(width=32, heads=2, backend="explicit")
    step, bias = Learned(core), LearnedBias(core)
    torch.nn.init.normal_(bias.table, std=0.1)
    real = torch.ones(1, 145, dtype=torch.bool)
    gates = GatesBetween((-torch.rand(1, 2, 145) / 10).requires_grad_(), causal=False)
    visibility = Visibility(real, window=3, grid=(12, 12), global_tokens=1, position_bias=bias, score_bias=gates)
    inputs = [torch.randn(1, 2, 145, 16, requires_grad=True) for _ in range(3)]
    flex.attend(*inputs, visibility, step.score_mod, step.mask_mod, gate.without_gpu_kernels()(step))
    print(json.dumps([[kernel.name, *verdict] for kernel, verdict in gate.verdicts.items()]))
