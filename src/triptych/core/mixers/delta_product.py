"""DeltaProduct (Siems et al., 2025). Each token takes several steps of the delta rule, and then reads:

    S ← (I - βⱼ kⱼ kⱼᵀ) S + βⱼ kⱼ vⱼᵀ,  for j = 1 … n

With β up to 2 each step can be a reflection, and two reflections make a rotation.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import CoreConfig, Kind
from triptych.core.convolution import ShortConvolution
from triptych.core.mixer import require_size
from triptych.core.mixers.delta import DeltaNet
from triptych.core.mixers.gates import gate_projection
from triptych.core.mixers.recurrence import Recurrence
from triptych.core.parts import Linear, at_least_fp32
from triptych.core.visibility import Visibility


class HouseholderSteps(nn.Module):
    """Runs the recurrence over n places for each token. A token's n keys, values and βs lie side by side."""

    def __init__(self, core: CoreConfig) -> None:
        super().__init__()
        self.recurrence = Recurrence(core)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, beta: Tensor, state: State | None
    ) -> Tensor:
        steps, causal = beta.shape[-1], replace(visibility, key_mask=None, causal=True)

        def one_way(*by_token: Tensor) -> Tensor:
            queries, keys, values, betas = (x.unflatten(-1, (steps, -1)).flatten(2, 3) for x in by_token)
            return self.recurrence(queries, keys, values, causal, None, betas, state)[:, :, steps - 1 :: steps]

        # Only a token's last step reads.
        inputs = F.pad(query, (key.shape[-1] - query.shape[-1], 0)), visibility.without_padding(key), value, beta
        output = one_way(*inputs)
        # The way back reverses the tokens, and keeps the order of each token's steps.
        return output if visibility.causal else output + one_way(*(x.flip(2) for x in inputs)).flip(2)


class DeltaProduct(DeltaNet):
    def __init__(
        self,
        core: CoreConfig,
        kind: Kind = "encoder",
        layer: int = 0,
        *,
        householder_steps: int = 2,
        max_beta: float = 2.0,
        convolution: int = 4,
    ) -> None:
        super().__init__(core, kind, layer, max_beta=max_beta, convolution=0)
        require_size("householder_steps", householder_steps)
        # The first step has the usual `key` and `value`, so that it can take over softmax's weights.
        widths = self.widths[1:] * (householder_steps - 1)
        self.later_steps = nn.ModuleList(Linear(core.width, width, core.bias or core.qkv_bias) for width in widths)
        self.convolution = ShortConvolution(sum(self.widths + widths), convolution, kind) if convolution else None
        self.beta = gate_projection(core.width, core.heads * householder_steps, core.bias)

    def build_step(self, config: CoreConfig) -> nn.Module:
        return HouseholderSteps(config)

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        layers = [self.query, self.key, self.value, *self.later_steps]
        query, *written = self.projected_heads(layers, x, visibility, state)
        query = self.rotated_to_length(query, self.head_width**-0.5, visibility, state)
        keys = torch.cat([self.rotated_to_length(key, 1.0, visibility, state) for key in written[::2]], dim=-1)
        values = torch.cat(written[1::2], dim=-1)
        betas = self.max_beta * at_least_fp32(self.beta(x)).sigmoid().unflatten(-1, (query.shape[1], -1))
        heads = self.step(query, self.repeat(keys), self.repeat(values), visibility, betas.transpose(1, 2), state)
        return self.merge(self.norm(heads), x)
