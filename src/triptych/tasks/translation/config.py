"""The settings of a translator and of its data. Importing them loads no Lightning."""

from dataclasses import dataclass, field
from typing import Literal

from triptych.core.config import MAX_LAYERS
from triptych.data.options import option
from triptych.errors import InputError, require_range
from triptych.nn.beam import SearchConfig
from triptych.nn.config import TextModelConfig
from triptych.tasks.text_config import TextOptions
from triptych.training.task_config import AddedMetrics, SmoothedConfig


@dataclass(frozen=True, kw_only=True)
class TranslatorConfig(TextModelConfig):
    decoder_layers: int | None = None
    """Blocks in the decoder. Default: as many as in the encoder."""
    tie_embeddings: bool = True
    """Use the embedding table as the output layer too."""
    output_bias: bool = False
    """Add a fixed number to each token's logit. It comes from a pretrained model, such as Marian."""
    search: SearchConfig = field(default_factory=SearchConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "decoder_layers", low=1, high=MAX_LAYERS)


@dataclass(frozen=True, kw_only=True)
class TranslationTaskConfig(SmoothedConfig, TranslatorConfig):
    """A translator and its training."""

    metrics: AddedMetrics = None
    """More torchmetrics classes to report against the first reference, such as [TranslationEditRate]."""


@dataclass(frozen=True, kw_only=True)
class TranslationOptions(TextOptions):
    source_lang: str | None = None
    """The source's file suffix, column or key, such as en."""
    target_lang: str | None = None
    """The target's file suffix, column or key, such as de."""
    source_column: int | None = option(None, "table", "kept")
    """In a table without a header, the source's column, counted from 1. Default: the first."""
    target_column: int | None = option(None, "table", "kept")
    """In a table without a header, the target's column. Default: the second."""
    header: bool | None = option(None, "table")
    """Whether a table's first row names its columns. Default: if it holds names of languages or sides."""
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] | None = option(None, "model")
    """sacrebleu's tokenizer. Default: the one that fits the target's script."""
    prefix: str | None = option(None, "model")
    """Text to put before every source. Default: none or, starting from T5, its own for the two languages."""
    batch_tokens: int = option(2048, "batches")
    """Tokens in a batch on the longer side, padding included, over all devices together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "batch_tokens", "source_column", "target_column", low=1)
        if self.source_lang is not None and self.source_lang == self.target_lang:
            raise InputError(f"data.source_lang and data.target_lang are both {self.source_lang!r}.")
