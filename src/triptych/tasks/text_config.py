"""The `data` settings that the text tasks share."""

from dataclasses import dataclass
from typing import Literal

from triptych.data.options import MAX_LENGTH, DataOptions, option
from triptych.data.tokenizer import MAX_VOCABULARY, SMALLEST_VOCABULARY
from triptych.errors import require_range


@dataclass(frozen=True, kw_only=True)
class TextOptions(DataOptions):
    tokens: Literal["subwords", "characters", "bytes"] = option("subwords", "preparation")
    """What a token is."""
    vocabulary_size: int | None = option(None, "preparation")
    """Most subwords in the tokenizer, which is trained on the training split. Default: 8,000."""
    lowercase: bool = option(False, "preparation")
    """Lower-case all text before it is tokenised."""
    max_length: int = option(256, "model")
    """Most tokens that the model takes at once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "vocabulary_size", low=SMALLEST_VOCABULARY, high=MAX_VOCABULARY)
        require_range(self, "data.", "max_length", low=2, high=MAX_LENGTH)
