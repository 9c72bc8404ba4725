"""What the text tasks share: a tokenizer, which is trained on their data or inherited from a pretrained model."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from triptych._support import atomic
from triptych.data.corpus import Corpus, encode_texts
from triptych.data.description import Described
from triptych.data.digests import digest, folded
from triptych.data.files.text import Warn
from triptych.data.module import DataModule
from triptych.data.tokenizer import TOKENIZER_FILE, Tokenizer
from triptych.errors import require
from triptych.nn.generation import NO_RULES, Generation
from triptych.nn.tokens import OWN_CONTROL, ControlTokens
from triptych.tasks.text_config import TextOptions

_DEFAULT_VOCABULARY = 8000
_TOLERATED_UNKNOWN = 0.002
_MOST_TRAINING_CHARACTERS = 1 << 30


Options = TypeVar("Options", bound=TextOptions)


class TextDataModule(DataModule[Options, Described]):
    """A DataModule whose model has a tokenizer."""

    @property
    def control(self) -> ControlTokens:
        return self.inherited.description.control if self.inherited else OWN_CONTROL

    @property
    def generation(self) -> Generation:
        return self.inherited.description.generation if self.inherited else NO_RULES

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Reuses a pretrained model's tokenizer as it is, since the prepared data keeps none of its original files."""
        return self.inherited.tokenizer if self.inherited and self.inherited.tokenizer else super().tokenizer

    @cached_property
    def summary(self) -> dict[str, Any]:
        return super().summary | {"token_kind": self.options.tokens}

    def text_marks(self, texts: list[str], limit: int | None = None) -> list[list[int]]:
        """Hashes each text twice, to find copies: as a whole, and as the `limit` tokens that the model reads."""
        if tokenizer := self.inherited and self.inherited.tokenizer:
            from_end = self.control.template and self.control.template.keeps_end
            kept, counts = (slice(-limit, None), (0, limit)) if from_end and limit else (slice(limit), (limit or 0, 0))
            parts = [tokenizer.shorten(text, *counts) for text in texts] if limit else texts
            read: list[Any] = [ids[kept] for ids in tokenizer.encode(parts)]
        elif limit and self.options.tokens == "subwords":
            # The tokenizer is still to be trained, but no token spans two words.
            read = [folded(" ".join(text.split(maxsplit=limit)[:limit])) for text in texts]
        else:
            read = [folded(text[:limit]) for text in texts]
        return [[digest(folded(text)), digest(part)] for text, part in zip(texts, read, strict=True)]

    def write_tokenizer(
        self, folder: Path, corpus: Corpus, columns: Sequence[str], *, keep_layout: bool = False
    ) -> Tokenizer:
        options = self.options
        if self.inherited and self.inherited.tokenizer:
            for name in ("vocabulary_size", "lowercase"):
                require(not getattr(options, name), f"data.{name} cannot be set: model.pretrained has its tokenizer.")
            require(options.tokens == "subwords", "data.tokens cannot be set: model.pretrained has its tokenizer.")
            tokenizer = self.inherited.tokenizer
        else:
            # Past about a gigabyte, evenly spaced rows teach the same vocabulary.
            rows = corpus.splits["train"][:: 1 + corpus.examples.data.nbytes // _MOST_TRAINING_CHARACTERS]
            texts = itertools.chain.from_iterable(corpus.stream(column, rows) for column in columns)
            if options.tokens == "subwords":
                size = options.vocabulary_size or _DEFAULT_VOCABULARY
                tokenizer = Tokenizer.train(texts, size, lowercase=options.lowercase, keep_layout=keep_layout)
            else:
                characters = set[str]()
                if options.tokens == "characters":
                    for text in texts:
                        characters.update(text.lower() if options.lowercase else text)
                tokenizer = Tokenizer.of_units(characters, lowercase=options.lowercase)
        atomic.write_text(folder / TOKENIZER_FILE, tokenizer.to_json())
        return tokenizer


def encode_column(tokenizer: Tokenizer, texts: Iterable[str], what: str, warn: Warn) -> Iterator[list[int]]:
    """Encodes the texts, and warns at the end if a pretrained vocabulary lacks many of their characters."""
    unknown = total = 0
    for ids in encode_texts(tokenizer, texts):
        unknown, total = unknown + (0 if tokenizer.unknown is None else ids.count(tokenizer.unknown)), total + len(ids)
        yield ids
    if unknown > _TOLERATED_UNKNOWN * total:
        warn(
            f"{unknown / total:.1%} of the {what}' tokens are characters that model.pretrained has no token for, and "
            "can neither read nor write. Choose a model that knows this script, or train from scratch."
        )
