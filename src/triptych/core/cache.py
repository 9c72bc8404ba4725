"""Keeps the layers' states between decoding steps, so that a step processes only the new token."""

from typing import Any

from torch import Tensor, nn


class State(dict[Any, Any]):
    """Holds one layer's decoding state: tensors with the batch first, or lists or tuples of them. It starts empty.

    A part that a mixer may have several of, such as a convolution, uses itself as its key.
    """

    length = 0
    """This many tokens were decoded before the current call."""

    def extend(self, name: str, new: Tensor) -> Tensor:
        """Appends a (batch, ..., tokens, width) tensor in place, and returns all the tokens so far."""
        start, end, buffer = self.length, self.length + new.shape[-2], self.get(name)
        if buffer is None or buffer.shape[-2] < end:
            # The buffer grows only a little, since beam search copies all of it at each step.
            larger = self[name] = new.new_empty(*new.shape[:-2], end + 4 + end // 4, new.shape[-1])
            if buffer is not None:
                larger[..., :start, :] = buffer[..., :start, :]
            buffer = larger
        buffer[..., start:end, :] = new
        return buffer[..., :end, :]

    def select(self, rows: Tensor) -> None:
        """Keeps, repeats or reorders the rows of the batch."""
        self.update({name: _selected(held, rows) for name, held in self.items()})


def start_of(state: State | None) -> int:
    """Returns the position of the first token of the current call."""
    return 0 if state is None else state.length


def _selected(held: Any, rows: Tensor) -> Any:
    if type(held) in (list, tuple):
        return type(held)(_selected(part, rows) for part in held)
    return held.index_select(0, rows) if isinstance(held, Tensor) and held.ndim else held


class KeyValueCache:
    """Holds the states of a stack's layers. Keys and values are written in place, so no gradient passes through."""

    def __init__(self) -> None:
        self.length = 0
        """This many tokens have been decoded so far. The stack advances the count."""
        self.memories: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """Holds each cross-attention's keys and values. The rows of one beam may share a single row here."""
        self.states: dict[nn.Module, State] = {}

    def state(self, layer: nn.Module) -> State:
        state = self.states.setdefault(layer, State())
        state.length = self.length
        return state

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends (batch, heads, tokens, head width) tensors, and returns all that the layer now holds."""
        state = self.state(layer)
        return state.extend("key", key), state.extend("value", value)

    def select(self, rows: Tensor) -> None:
        """Keeps, repeats or reorders the rows of self-attention, as beam search does."""
        for layer, state in self.states.items():
            getattr(layer, "select_rows", State.select)(state, rows)

    def select_memories(self, rows: Tensor) -> None:
        for layer, (key, value) in self.memories.items():
            self.memories[layer] = key.index_select(0, rows), value.index_select(0, rows)
