import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import MAX_CONVOLUTION, Kind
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

    def forward(self, x: Tensor, visibility: Visibility, state: State | None = None) -> Tensor:
        """Maps (batch, tokens, channels) to the same shape."""
        weight = self.weight[:, : self.size] if visibility.causal else self.weight
        x = visibility.without_padding(x)
        if state is not None and self in state:
            padded = torch.cat([state[self], x], dim=1)
        else:
            padded = F.pad(x, (0, 0, self.size - 1, weight.shape[1] - self.size))
        if state is not None:
            state[self] = padded[:, x.shape[1] :].clone()
        # Treating the sequence as a channels-last image of one row saves a copy.
        row = padded.transpose(1, 2)[:, :, None]
        return F.conv2d(row, weight[:, None, None], self.bias, groups=len(weight))[:, :, 0].transpose(1, 2)
