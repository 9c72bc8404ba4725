"""Keeps apart the documents that are packed into a batch of windows."""

from collections.abc import Callable

import torch
from torch import Tensor

_SHORTEST_GROUP = 16


class Documents:
    """Lets a causal layer read each document as a sequence of its own.

    A mask would serve attention alone. This also starts positions, convolutions and any mixer's state anew, a user's
    included. Documents whose lengths are within a factor of two form one batch, in which padding comes last.
    """

    def __init__(self, starts: Tensor) -> None:
        """`starts` is (batch, tokens), and True at each document's first token. A window's first token counts too."""
        is_first = starts.cpu() | (torch.arange(starts.shape[1]) == 0)
        firsts = is_first.flatten().nonzero()[:, 0]
        lengths = firsts.diff(append=torch.tensor([starts.numel()]))
        groups = lengths.clamp(min=_SHORTEST_GROUP).log2().ceil()
        places, are_real = [], []
        for group in groups.unique():
            first, length = firsts[groups == group, None], lengths[groups == group, None]
            steps = torch.arange(int(length.max()))
            places.append(first + steps.minimum(length - 1))  # The last token is repeated as padding.
            are_real.append((steps < length).flatten())
        self.shapes = [own.shape for own in places]
        unpacked, real = torch.cat([own.flatten() for own in places]), torch.cat(are_real).nonzero()[:, 0]
        self.unpacking, self.packing = unpacked.to(starts.device), real[unpacked[real].argsort()].to(starts.device)

    def apply(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Takes and gives (batch, tokens, ...), as `layer` does."""
        groups = x.flatten(0, 1).index_select(0, self.unpacking).split([shape.numel() for shape in self.shapes])
        outputs = [layer(own.unflatten(0, shape)).flatten(0, 1) for own, shape in zip(groups, self.shapes, strict=True)]
        return torch.cat(outputs).index_select(0, self.packing).unflatten(0, x.shape[:2])
