"""Embeds text for a stack."""

from torch import Tensor, nn

from triptych.core.parts import build_norm
from triptych.core.positions import absolute_positions
from triptych.nn.config import TextModelConfig


class TextEmbedding(nn.Module):
    """Turns token ids into vectors, and adds their positions."""

    def __init__(self, config: TextModelConfig, vocabulary_size: int, max_length: int, deviation: float) -> None:
        super().__init__()
        core = config.core
        self.scale = core.width**0.5 if config.scale_embeddings else 1.0
        self.tokens = nn.Embedding(vocabulary_size, core.width)
        self.positions = absolute_positions(core, (max_length,))
        self.norm = build_norm(core) if config.embedding_norm else nn.Identity()
        nn.init.normal_(self.tokens.weight, std=deviation)

    def forward(self, tokens: Tensor, start: int = 0, added: Tensor | None = None) -> Tensor:
        """Maps (batch, tokens) ids, from position `start`, to (batch, tokens, width). `added` joins before the norm."""
        x = self.positions(self.look_up(tokens) * self.scale, start)
        return self.norm(x if added is None else x + added)

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens)
