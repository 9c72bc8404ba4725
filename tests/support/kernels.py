"""Compares a compiled operation with its plain form in fp64, which no kernel takes."""

import torch

from triptych.core.kernels.fused import plain_forms


def results(function, inputs, parameters=()):
    """Returns the outputs, and the gradients of the inputs and parameters under seeded upstream gradients."""
    leaves = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in outputs]
    wanted = [x for x in [*leaves, *parameters] if torch.is_tensor(x) and x.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, wanted, upstream, materialize_grads=True)]


def in_fp64(inputs):
    return [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]


def is_compiled(output):
    nodes, names = [output.grad_fn], set()
    while nodes:
        names.add((node := nodes.pop()).name())
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return "_DifferentiatedBackward" in names


def assert_all_close(found, expected, tolerance):
    for number, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert x.shape == y.shape
        assert (x - y).abs().max() <= tolerance * max(y.abs().max(), 1e-2), f"result {number}"


def assert_matches_plain_form(function, inputs, tolerance=3e-6, oracle=None, parameters=()):
    found = results(function, inputs, parameters)
    assert is_compiled(found[0])
    with plain_forms():
        assert_all_close(found, results(oracle or function, in_fp64(inputs), parameters), tolerance)
