"""This package is the transformer that every task shares. It needs only torch, and LLVM for its kernels.

Read it in this order: visibility, attention, steps, mixer, multihead, stack. The other files plug into those.
"""

from triptych.core.attention import attend, dot_product_attention
from triptych.core.auxiliary import add_loss, log_scalar
from triptych.core.cache import KeyValueCache, State
from triptych.core.capture import capture_attention
from triptych.core.config import CoreConfig, Kind
from triptych.core.convolution import ShortConvolution
from triptych.core.kernels.fused import plain_forms
from triptych.core.mixer import Mixer
from triptych.core.mixers.recurrence import Recurrence
from triptych.core.multihead import MultiHeadAttention, MultiHeadMixer, SelfAttention
from triptych.core.parts import FeedForward
from triptych.core.positions import relative_positions
from triptych.core.stack import Block, Stack
from triptych.core.steps import FlexStep
from triptych.core.visibility import Visibility

__all__ = [
    "Block",
    "CoreConfig",
    "FeedForward",
    "FlexStep",
    "KeyValueCache",
    "Kind",
    "Mixer",
    "MultiHeadAttention",
    "MultiHeadMixer",
    "Recurrence",
    "SelfAttention",
    "ShortConvolution",
    "Stack",
    "State",
    "Visibility",
    "add_loss",
    "attend",
    "capture_attention",
    "dot_product_attention",
    "log_scalar",
    "plain_forms",
    "relative_positions",
]
