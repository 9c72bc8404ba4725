"""The input adapter for text."""

from torch import Tensor, nn

from triptych.core.parts import build_norm
from triptych.core.positions import absolute_positions
from triptych.nn.config import TextModelConfig


class TextEmbedding(nn.Module):
    """The input adapter for text: token vectors plus positions."""

    def __init__(self, config: TextModelConfig, vocabulary_size: int, max_length: int, deviation: float) -> None:
        super().__init__()
        core = config.core
        self.scale = core.width**0.5 if config.scale_embeddings else 1.0
        self.tokens = nn.Embedding(vocabulary_size, core.width)
        self.positions = absolute_positions(core, (max_length,))
        self.norm = build_norm(core) if config.embedding_norm else nn.Identity()
        nn.init.normal_(self.tokens.weight, std=deviation)

    def forward(self, tokens: Tensor, start: int = 0, added: Tensor | None = None) -> Tensor:
        """(batch, tokens) ids, the first at position `start` → (batch, tokens, width). `added` precedes the norm."""
        x = self.positions(self.look_up(tokens) * self.scale, start)
        return self.norm(x if added is None else x + added)

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens)
