import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from triptych import atomic
from triptych.data.corpus import Corpus
from triptych.data.module import DataModule
from triptych.data.options import TextOptions
from triptych.data.token_store import encode_texts
from triptych.errors import require
from triptych.preprocessing.text import Warn
from triptych.preprocessing.tokenizer import TOKENIZER_FILE, Tokenizer
from triptych.preprocessing.tokens import OWN_CONTROL, ControlTokens

Options = TypeVar("Options", bound=TextOptions)

_DEFAULT_VOCABULARY = 8000
_TOLERATED_UNKNOWN = 0.002
_MOST_TRAINING_CHARACTERS = 1 << 30


class TextDataModule(DataModule[Options]):
    """What the text tasks share: a tokenizer, which is trained on their data or inherited from a pretrained model."""

    @property
    def _control(self) -> ControlTokens:
        return self.inherited.description.control if self.inherited else OWN_CONTROL

    def _write_tokenizer(
        self, folder: Path, corpus: Corpus, columns: Sequence[str], *, keep_layout: bool = False
    ) -> Tokenizer:
        options = self.options
        if self.inherited and self.inherited.tokenizer:
            for name in ("vocabulary_size", "lowercase"):
                require(not getattr(options, name), f"data.{name} cannot be set: model.pretrained has its tokenizer.")
            tokenizer = self.inherited.tokenizer
        else:
            # Past about a gigabyte, evenly spaced rows teach the same vocabulary.
            rows = corpus.splits["train"][:: 1 + corpus.examples.data.nbytes // _MOST_TRAINING_CHARACTERS]
            texts = itertools.chain.from_iterable(corpus.stream(column, rows) for column in columns)
            size = options.vocabulary_size or _DEFAULT_VOCABULARY
            tokenizer = Tokenizer.train(texts, size, lowercase=options.lowercase, keep_layout=keep_layout)
        atomic.write_text(folder / TOKENIZER_FILE, tokenizer.to_json())
        return tokenizer


def encode_column(tokenizer: Tokenizer, texts: Iterable[str], what: str, warn: Warn) -> Iterator[list[int]]:
    """Warns at the end if a pretrained vocabulary cannot spell them."""
    unknown = total = 0
    for ids in encode_texts(tokenizer, texts):
        unknown, total = unknown + (0 if tokenizer.unknown is None else ids.count(tokenizer.unknown)), total + len(ids)
        yield ids
    if unknown > _TOLERATED_UNKNOWN * total:
        warn(
            f"{unknown / total:.1%} of the {what}' tokens are characters that model.pretrained has no token for, and "
            "can neither read nor write. Choose a model that knows this script, or train from scratch."
        )
