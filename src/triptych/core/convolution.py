from typing import Any

import torch
from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import MAX_CONVOLUTION, Kind
from triptych.core.kernels.convolution import convolve
from triptych.core.visibility import Visibility
from triptych.errors import require


class ShortConvolution(nn.Module):
    """Convolves each channel over a token and the `size - 1` before it. In an encoder, it reaches as far ahead too."""

    def __init__(self, channels: int, size: int, kind: Kind, *, bias: bool = False) -> None:
        super().__init__()
        is_valid = isinstance(size, int) and 1 <= size <= MAX_CONVOLUTION
        require(is_valid, f"A convolution takes from 1 to {MAX_CONVOLUTION} tokens, not {size}.")
        self.size, taps = size, size if kind == "decoder" else 2 * size - 1
        self.weight = nn.Parameter(torch.empty(channels, taps).uniform_(-(taps**-0.5), taps**-0.5))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def identity(self) -> Tensor:
        """Gives the weight with which each token passes unchanged."""
        weight = torch.zeros_like(self.weight)
        weight[:, self.size - 1] = 1
        return weight

    def forward(self, x: Any, visibility: Visibility, state: State | None = None, *, silu: bool = False) -> Any:
        """Maps (batch, tokens, channels) to the same shape. With `silu`, that activation follows in the same pass.

        A list of tensors that share out the channels gives such a list, and saves the memory of joining them.
        """
        weight: Tensor = self.weight
        if visibility.causal and weight.shape[1] > self.size:
            weight = weight[:, : self.size]
        earlier, later = self.size - 1, weight.shape[1] - self.size
        if isinstance(x, list):
            widths = [part.shape[2] for part in x]
            if state is not None or self.bias is not None:
                return list(self.forward(torch.cat(x, dim=2), visibility, state, silu=silu).split(widths, dim=2))
            pairs = zip(map(visibility.without_padding, x), weight.split(widths), strict=True)
            return [convolve(part, own, None, earlier, later, silu) for part, own in pairs]
        x = visibility.without_padding(x)
        if state is None:
            return convolve(x, weight, self.bias, earlier, later, silu)
        joined = torch.cat([state[self] if self in state else x.new_zeros(len(x), earlier, x.shape[2]), x], dim=1)
        state[self] = joined[:, x.shape[1] :].clone()
        return convolve(joined, weight, self.bias, 0, later, silu)
