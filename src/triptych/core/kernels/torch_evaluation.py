"""Computes a recorded formula with torch's operators, which can be differentiated any number of times."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.kernels.formula import Step

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"floordiv": operator.floordiv, "softplus": F.softplus, "gelu": F.gelu},
    **{"float": Tensor.float, "int": Tensor.long, "bool": Tensor.bool},
}
"""Every other operation has its name in torch."""


def evaluate(formula: Step, inputs: Mapping[str, Tensor], arguments: Sequence[Any]) -> Tensor:
    """The inputs broadcast against each other. `arguments` are the trace's."""

    @cache
    def value(step: Step) -> Tensor:
        match step:
            case "input", name:
                return inputs[name]
            case "constant", _, number:
                return torch.tensor(number)
            case "number" | "small", place:
                return torch.tensor(arguments[place])
            case "table", place, *axes:
                index = torch.tensor(0)
                for along, size in axes:
                    index = index * value(size) + value(along) % value(size)
                return arguments[place][inputs["batch"], inputs["head"], index]
        return (_OPERATIONS.get(step[0]) or getattr(torch, step[0]))(*map(value, step[1:]))

    return value(formula)
