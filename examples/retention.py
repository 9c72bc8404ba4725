"""Retention (Sun et al., 2023) as a mixer of your own: linear attention in which each head forgets at a fixed rate.

triptych train --config language-model.yaml --model.core.mixer examples/retention.py:Retention
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core import CoreConfig, Kind, Mixer, State, Visibility, relative_positions


class Retention(Mixer):
    honours = ("rotary",)  # A config that asks it for a window, say, is refused.
    is_recurrent = True
    rate: Tensor

    def __init__(self, core: CoreConfig, kind: Kind, layer: int, *, shortest_memory: float = 8.0) -> None:
        super().__init__(core, kind, layer)
        self.heads, inner = core.heads, core.heads * core.head_width
        self.input = nn.Linear(core.width, 4 * inner, bias=False)
        self.output = nn.Linear(inner, core.width, bias=False)
        self.positions = relative_positions(core)
        self.register_buffer("rate", 0.5 ** torch.arange(core.heads)[:, None, None] / shortest_memory)

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        query, key, value, gate = self.input(x).unflatten(-1, (4, self.heads, -1)).permute(2, 0, 3, 1, 4)
        start, length = 0 if state is None else state.length, x.shape[1]
        query, key = (self.positions.rotate(part, visibility, start) for part in (query, key))
        key, place = visibility.without_padding(key), torch.arange(length, device=x.device)[:, None]

        def kept(distance: Tensor | int) -> Tensor:
            return (-self.rate.float() * distance).exp().to(value.dtype)

        weights = query @ key.mT * kept((place - place.T).abs())
        output = (weights.tril() if visibility.causal else weights) @ value
        if state is not None:  # While decoding, one matrix for each head stands for all earlier tokens.
            memory = state.get("memory", value.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1]))
            output = output + (query * kept(place + 1)) @ memory
            state["memory"] = kept(length) * memory + (key * kept(length - 1 - place)).mT @ value
        output = F.rms_norm(output, output.shape[-1:], eps=1e-6) * F.silu(gate)
        return self.output(output.transpose(1, 2).flatten(2))
