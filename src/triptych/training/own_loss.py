"""The loss that `model.loss` names."""

from dataclasses import replace

import torch
from torch import nn

from triptych._support.plugins import Plugin, is_foreign
from triptych.core.parts import own_random_stream


def build_loss(loss: Plugin) -> nn.Module | None:
    if not loss.source:
        return None
    if not is_foreign(loss.source):  # torch's losses take their weights as tensors, and a config has lists.
        names = [name for name, value in loss.args.items() if name.endswith("weight") and isinstance(value, list)]
        loss = replace(loss, args=loss.args | {name: torch.tensor(loss.args[name]).float() for name in names})
    with own_random_stream("loss"):
        return loss.build(nn.Module)
