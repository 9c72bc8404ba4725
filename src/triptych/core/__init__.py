"""The transformer that every task shares. It needs torch alone.

Read it in this order: visibility, attention, multihead, block, stack. The other files plug into those.
"""

from triptych.core.attention import attend, dot_product_attention
from triptych.core.block import Block
from triptych.core.cache import KeyValueCache
from triptych.core.capture import capture_attention
from triptych.core.config import CoreConfig
from triptych.core.multihead import MultiHeadAttention
from triptych.core.single_head import SelfAttention
from triptych.core.stack import Stack
from triptych.core.visibility import Visibility

__all__ = [
    "Block",
    "CoreConfig",
    "KeyValueCache",
    "MultiHeadAttention",
    "SelfAttention",
    "Stack",
    "Visibility",
    "attend",
    "capture_attention",
    "dot_product_attention",
]
