"""Defines the interface of a mixer, which is the layer that moves information between tokens."""

from collections.abc import Collection
from typing import ClassVar

from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import CoreConfig, Kind
from triptych.core.visibility import Visibility
from triptych.errors import InputError, require

MAX_SIZE = 2**16


class Mixer(nn.Module):
    """Takes the place of self-attention. It owns its projections and its decoding state."""

    honours: ClassVar[Collection[str]] = ()
    """Names the `mixers.OPTIONS` that this mixer implements. A config that turns on another is refused."""
    kinds: ClassVar[Collection[Kind]] = ("encoder", "decoder")
    """Names the kinds of stack that can use this mixer."""
    exports: ClassVar[bool] = False
    """This is True if one ONNX graph of the mixer serves every input length."""
    is_recurrent: ClassVar[bool] = False
    """This is True if it keeps a state of one size without a `Recurrence`. It then reads prompts of any length."""
    adds_score_bias: ClassVar[bool] = False
    """This is True if the mixer passes a `Visibility.score_bias` to its step. A user's step must then apply it."""

    def __init__(self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__()
        self.kind, self.layer = kind, layer

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        """Maps (batch, tokens, width) to the same shape.

        While decoding, `x` holds the tokens that follow the first `state.length`, and `state` is updated in place.
        """
        raise NotImplementedError

    def select_rows(self, state: State, rows: Tensor) -> None:
        """Keeps, repeats or reorders the state's rows for a search.

        Override it if a tensor's batch axis is not first.
        """
        state.select(rows)


def checked_mixer_output(mixer: nn.Module, output: object, x: Tensor) -> Tensor:
    """Refuses anything but one tensor of the shape of `x`, since a state or a loss beside it would be dropped."""
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{type(mixer).__name__} must return one tensor of its input's shape, {tuple(x.shape)}, and not {found}. "
            "Keep a state in `state`, and add a loss with triptych.add_loss."
        )
    return output


def require_size(name: str, value: object, multiple: int = 1) -> None:
    """Refuses an entry of `mixer_args` that is not a valid size."""
    is_valid = isinstance(value, int) and 0 < value <= MAX_SIZE and value % multiple == 0
    wanted = "a whole number" if multiple == 1 else f"a multiple of {multiple}"
    require(is_valid, f"model.core.mixer_args.{name} must be {wanted} from 1 to {MAX_SIZE}, not {value}.")
