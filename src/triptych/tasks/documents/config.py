"""The settings of a document classifier and of its data. Importing them loads no Lightning."""

from dataclasses import dataclass
from typing import Literal

from triptych.data.files import columns
from triptych.data.options import option
from triptych.errors import require_range
from triptych.nn.config import TextModelConfig
from triptych.tasks.classification.config import ClassificationConfig, ClassificationOptions
from triptych.tasks.text_config import TextOptions

MAX_BUCKETS = 2**24
LongDocuments = Literal["truncate", "ends", "windows"]


@dataclass(frozen=True, kw_only=True)
class DocumentClassifierConfig(TextModelConfig):
    pooling: Literal["mean", "cls"] = "mean"
    """How a document's tokens become one vector."""
    global_cls: bool = True
    """Whether the CLS token has no position, and sees and is seen past any window."""
    head_norm: bool | Literal["last"] = True
    """Normalise the pooled vector before the head's hidden layer or, with last, after its activation."""
    head_activation: Literal["tanh", "relu", "gelu"] = "tanh"
    """The activation of the head's hidden layer."""
    bigram_buckets: int = 0
    """Rows in a hashed table of token pairs, such as 262144, whose vectors are added to the tokens'."""
    embedding_offset: float = 0.0
    """Add to every token one learned vector that starts with this deviation, such as 1."""
    segments: bool | None = None
    """Add a learned vector to the second text of a pair. Default: as the pretrained model does, or else yes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "bigram_buckets", low=0, high=MAX_BUCKETS)
        require_range(self, "model.", "embedding_offset", low=0, high=100)


@dataclass(frozen=True, kw_only=True)
class DocumentTaskConfig(ClassificationConfig, DocumentClassifierConfig):
    """A document classifier and its training."""

    adversarial_noise: float = 0.0
    """Train on embeddings that are moved by this share of their norm, such as 0.04, to where the loss rises fastest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "adversarial_noise", low=0, high=1)


@dataclass(frozen=True, kw_only=True)
class DocumentOptions(ClassificationOptions, TextOptions):
    text_column: columns.Choice = option(None, "table", "column")
    """The text's column, or several to join: subject,body. Default: the column named text, body or the like."""
    pair_column: str | int | None = option(None, "table", "column")
    """The second text of each pair. Default: that of premise and hypothesis, sentence1 and sentence2, or the like."""
    max_length: int = option(1000, "model")
    """Most tokens that the model takes at once."""
    long_documents: LongDocuments = option("truncate", "model")
    """Whether a longer document is classified from its start, from both ends, or whole by pooling over windows."""
    train_crop: int | None = option(None, "batches")
    """Train on a random run of this many tokens from each document."""
    token_dropout: float = option(0.0, "batches")
    """Share of a document's tokens removed at random in training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "train_crop", low=1)
        require_range(self, "data.", "token_dropout", low=0, high=0.99)
