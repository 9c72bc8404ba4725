"""The settings of a language model and of its data. Importing them loads no Lightning."""

from dataclasses import dataclass

from triptych.data.files import columns
from triptych.data.options import option
from triptych.errors import require, require_range
from triptych.tasks.language_model.model import LanguageModelConfig
from triptych.tasks.text_config import TextOptions
from triptych.training.task_config import SmoothedConfig

_MOST_LONGER = 64


@dataclass(frozen=True, kw_only=True)
class LanguageTaskConfig(SmoothedConfig, LanguageModelConfig):
    """A causal language model and its training."""

    label_smoothing: float = 0.0
    """Share of the target's probability that is spread over all tokens. It raises the perplexity."""
    test_longer: list[int] | None = None
    """Also take the test's loss in windows of so many times data.max_length: [2, 4] adds loss_2x and loss_4x."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = all(2 <= factor <= _MOST_LONGER for factor in self.test_longer or [])
        require(is_valid, f"model.test_longer takes factors from 2 to {_MOST_LONGER}, not {self.test_longer}.")
        require(
            not (self.compile and self.separate_documents),
            "model.compile needs steady shapes, and model.separate_documents has new ones in each batch: drop one.",
        )


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(TextOptions):
    tokenizer: str | None = option(None, "preparation")
    """A published tokenizer, as a Hugging Face id, a folder or a tokenizer.json. Default: one is trained."""
    max_tokens: int | None = option(None, "preparation")
    """Train on at most this many tokens, and read only so much of the source. A hub's data set is then streamed."""
    text_column: columns.Choice = option(None, "table", "kept")
    """In a table, the text's column, or several to join. Default: the column named text, body or the like."""
    header: bool | None = option(None, "table")
    """Whether a table's first row names its columns. Default: as it looks."""
    rows_are_lines: bool | None = option(None, "table", "kept")
    """Whether a table's rows are the lines of one text. Default: if they end in line breaks and some are blank."""
    batch_tokens: int = option(4096, "batches")
    """Tokens in a batch, as whole windows of max_length, over all devices together."""
    shift_windows: bool = option(False, "batches")
    """Start each training window at a random token, so that every epoch cuts the text anew."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "batch_tokens", low=1)
        require_range(self, "data.", "max_tokens", low=self.max_length)
        require(
            not (self.max_tokens and self.max_train), "data.max_train would read all the text: drop it or max_tokens."
        )
