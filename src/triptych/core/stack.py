from torch import Tensor, nn

from triptych.core.block import Block
from triptych.core.cache import KeyValueCache
from triptych.core.config import CoreConfig
from triptych.core.dropout import Dropout
from triptych.core.parts import build_norm
from triptych.core.visibility import Visibility


class Stack(nn.Module):
    """Blocks in sequence: an encoder, a `decoder`, or one with `cross`-attention. `Visibility` makes it causal."""

    def __init__(self, config: CoreConfig, *, decoder: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            Block(config, layer, decoder=decoder, cross=cross) for layer in range(config.layers)
        )
        self.norm = build_norm(config) if config.norm_placement == "pre" else nn.Identity()
        for name, module in self.blocks.named_modules():
            if isinstance(module, nn.Linear) and ".step." not in name:  # A user's attention sets up its own layers.
                # Layers that write to the residual stream start small, so that its size does not grow with depth.
                nn.init.xavier_uniform_(module.weight, (2 * config.layers) ** -0.5 if name.endswith("output") else 1.0)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        memory_visibility: Visibility | None = None,
        cache: KeyValueCache | None = None,
        *,
        outputs: int | None = None,
    ) -> Tensor:
        """(batch, tokens, width) → the same. With a cache, `x` holds only the tokens that are new.

        With `outputs`, only so many leading tokens are returned, and the last feed-forward layer skips the others.
        """
        x, new_tokens = self.dropout(x), x.shape[1]
        for number, block in enumerate(self.blocks, 1):
            x = block(x, visibility, memory, memory_visibility, cache, outputs if number == len(self.blocks) else None)
        if cache is not None:
            cache.length += new_tokens
        return self.norm(x)
