from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from triptych.preprocessing.tokenizer import Tokenizer


@dataclass(frozen=True)
class StoredModel:
    """A trained model as data, whether Triptych saved it or someone else published it. No network is built yet."""

    config: Any
    description: Any
    tokenizer: Tokenizer | None
    read_weights: Callable[[], dict[str, Tensor]]
    """Gives them under the names of this project's modules."""
    temperature: float = 1.0
