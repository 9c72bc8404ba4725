"""Softmax attention by another route, so that only its rounding differs. A sound bench never calls it better or worse.

triptych bench examples/softmax_in_disguise.py:SoftmaxInDisguise
"""

from torch import Tensor, nn

from triptych.core import CoreConfig, Visibility, attend


class SoftmaxInDisguise(nn.Module):
    def __init__(self, core: CoreConfig) -> None:
        super().__init__()
        self.scale, self.dropout = core.head_width**-0.5, core.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
        # The factor moves from the keys to the queries. It is no power of two, so both are rounded anew.
        query, key = query * 3, key * (self.scale / 3)
        return attend(query, key, value, visibility, scale=1.0, dropout=self.dropout * self.training)[0]
