from torch import Tensor, nn


class KeyValueCache:
    """The keys and values that each attention layer has seen so far, so that a decoding step costs one token.

    It writes in place, so no gradient passes through it.
    """

    def __init__(self) -> None:
        self.length = 0
        """Tokens decoded so far. The stack advances it."""
        self.memories: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """Each cross-attention's keys and values. Several rows in sequence, such as a beam, may share one row here."""
        self._buffers: dict[nn.Module, Tensor] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends (batch, heads, tokens, head width) tensors, and returns all that the layer now holds."""
        (batch, heads, new, width), buffer = key.shape, self._buffers.get(layer)
        start, end = self.length, self.length + new
        if buffer is None or buffer.shape[3] < end:
            # Little room ahead, since beam search copies all of it at each step.
            larger = self._buffers[layer] = key.new_empty(batch, 2, heads, end + 4 + end // 4, width)
            if buffer is not None:
                larger[:, :, :, :start] = buffer[:, :, :, :start]
            buffer = larger
        buffer[:, 0, :, start:end], buffer[:, 1, :, start:end] = key, value
        return buffer[:, 0, :, :end], buffer[:, 1, :, :end]

    def select(self, rows: Tensor) -> None:
        """Keeps, repeats or reorders the rows of self-attention, as beam search does."""
        for layer, buffer in self._buffers.items():
            self._buffers[layer] = buffer.index_select(0, rows)

    def select_memories(self, rows: Tensor) -> None:
        for layer, (key, value) in self.memories.items():
            self.memories[layer] = key.index_select(0, rows), value.index_select(0, rows)
