import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from triptych.data.corpus import Corpus, CorpusFacts, TokenStore, percentiles, write_tokens
from triptych.data.digests import digest, folded
from triptych.data.files.text import fitting_bleu_tokenizer
from triptych.data.loader import Batch
from triptych.data.marks import unordered
from triptych.data.plan import TokenPlan
from triptych.data.reader import Example
from triptych.data.tokenizer import Tokenizer
from triptych.errors import require
from triptych.nn.tokens import pad
from triptych.tasks.text import TextDataModule, encode_column
from triptych.tasks.translation.codes import require_known_code, source_text
from triptych.tasks.translation.config import TranslationOptions
from triptych.tasks.translation.languages import code, english_name, with_prefix
from triptych.tasks.translation.model import USUAL_LENGTH_LIMIT, TranslationDescription
from triptych.tasks.translation.reader import TranslationReader

_LENGTH_MARGIN = 1.5


class TranslationData(TextDataModule[TranslationOptions, TranslationDescription]):
    task = "translation"
    options_type = TranslationOptions
    unit = "tokens"

    def reader(self, description: TranslationDescription | None = None) -> TranslationReader:
        reader = TranslationReader(self.options)
        if description:
            reader.source_lang = reader.source_lang or description.source_lang
            reader.target_lang = reader.target_lang or description.target_lang
        return reader

    @cached_property
    def sides(self) -> tuple[TokenStore, TokenStore]:
        return TokenStore(self.folder, "input"), TokenStore(self.folder, "target")

    @cached_property
    def plan(self) -> TokenPlan:
        rows, lengths = self.corpus.splits["train"], self._pair_lengths(*self.sides)
        rows = rows[lengths[rows] <= self.options.max_length]
        return TokenPlan(rows, self.options.batch_tokens, lengths[rows], self.sides[1].lengths[rows] + 1)

    @property
    def lengths(self) -> np.ndarray:
        return self.sides[0].lengths

    def marks(self, examples: list[Example]) -> list[list[int]]:
        """Hashes each pair to find copies: pairs that share a source, or of which one is the other's reverse."""
        sources = self.text_marks([example.input for example in examples])
        targets = (digest(folded(example.target)) for example in examples)
        return [[*source, unordered([source[0], target])] for source, target in zip(sources, targets, strict=True)]

    def collate(self, rows: np.ndarray) -> Batch:
        (source, target), control = (side.take(rows) for side in self.sides), self.description.control
        fed, expected = pad(target, control, start=True), pad(target, control, end=True)
        return {"source": self.description.batch(source), "target": fed, "expected": expected}

    def describe(
        self, folder: Path, reader: TranslationReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[TranslationDescription, dict[str, Any]]:
        options, train, warn = self.options, corpus.splits["train"], reader.report.warn
        tokenizer, prefix = self.write_tokenizer(folder, corpus, ["input", "target"]), self._prefix(reader)
        texts = self._source_texts(corpus, tokenizer, prefix)
        sources = write_tokens(folder, "input", encode_column(tokenizer, texts, "sources", warn))
        written = encode_column(tokenizer.for_targets, corpus.stream("target"), "targets", warn)
        targets = write_tokens(folder, "target", written)
        too_long = self._pair_lengths(sources, targets) > options.max_length
        require(not too_long[train].all(), f"Every pair is over {options.max_length} tokens: raise --data.max_length.")
        if too_long.any():
            left_out = int(too_long[train].sum())
            warn(
                f"{too_long.sum():,} pairs are over {options.max_length} tokens, the first at "
                f"{corpus.take('place', [int(too_long.argmax())])[0]}: {left_out:,} are left out of training, and "
                f"{too_long.sum() - left_out:,} held-out ones are cut. To keep them, raise --data.max_length."
            )
        sample = corpus.stream("target", train[:: 1 + len(train) // 1000])
        description = TranslationDescription(
            vocabulary_size=len(tokenizer),
            max_length=options.max_length,
            source_lang=reader.source_lang,
            target_lang=reader.target_lang,
            bleu_tokenizer=options.bleu_tokenizer or fitting_bleu_tokenizer(sample),
            prefix=prefix,
            by_sentence=bool(self.inherited and self.inherited.description.by_sentence),
            length_limit=self._length_limit(*(side.lengths[train[~too_long[train]]] for side in (sources, targets))),
            control=self.control,
            generation=self.generation,
        )
        shown = ("source_lang", "target_lang", "prefix", "bleu_tokenizer", "vocabulary_size", "max_length")
        return description, {
            **{name: getattr(description, name) for name in shown},
            "truncated": {"examples": int(too_long.sum())},
            "lengths": {"source": percentiles(sources.lengths), "target": percentiles(targets.lengths)},
        }

    def _source_texts(self, corpus: Corpus, tokenizer: Tokenizer, prefix: str) -> Iterator[str]:
        if self.options.rules < 3:
            yield from (with_prefix(prefix, source) for source in corpus.stream("input"))
            return
        require_known_code(tokenizer, prefix.strip(), "data.prefix")
        for place, source in zip(corpus.stream("place"), corpus.stream("input"), strict=True):
            require_known_code(tokenizer, text := source_text(prefix, source), place)
            yield text

    def _pair_lengths(self, sources: TokenStore, targets: TokenStore) -> np.ndarray:
        """Gives the length of each pair's longer side, with its control tokens."""
        added = self.control.template.added if self.control.template else 1
        return np.maximum(sources.lengths + added, targets.lengths + 1)

    def _length_limit(self, sources: np.ndarray, targets: np.ndarray) -> tuple[float, int]:
        """Chooses a length limit well above every training target, so that only a runaway translation reaches it."""
        ratio, extra = self.inherited.description.length_limit if self.inherited else USUAL_LENGTH_LIMIT
        ratio = max(ratio, round(_LENGTH_MARGIN * float(targets.sum() / max(1, sources.sum())), 2))
        return ratio, max(extra, math.ceil((_LENGTH_MARGIN * (targets + 1) - ratio * sources).max()))

    def _prefix(self, reader: TranslationReader) -> str:
        earlier = self.inherited.description if self.inherited else None
        if self.options.prefix is not None or earlier is None or not earlier.prefix:
            return self.options.prefix or ""
        sides = [code(side or "") for side in (reader.source_lang, reader.target_lang)]
        if sides == [code(side or "") for side in (earlier.source_lang, earlier.target_lang)]:
            return earlier.prefix
        source, target = map(english_name, sides)
        require(
            source and target,
            f"model.pretrained is told its task by a prefix, such as {earlier.prefix!r}: set yours with --data.prefix.",
        )
        return f"translate {source} to {target}: "
