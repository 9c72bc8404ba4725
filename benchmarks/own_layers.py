"""The control of a conversion: softmax under another name, so that `convert` fits the original's own layers anew."""

from triptych.core.multihead import MultiHeadAttention


class OwnLayers(MultiHeadAttention):
    pass
