from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from triptych.data.corpus import Corpus, CorpusFacts
from triptych.data.loading import Batch
from triptych.data.options import TranslationOptions
from triptych.data.plan import TokenPlan
from triptych.data.readers.languages import code, english_name
from triptych.data.readers.translation import TranslationReader
from triptych.data.text_module import TextDataModule, encode_column
from triptych.data.token_store import TokenStore, percentiles, write_tokens
from triptych.errors import require
from triptych.preprocessing.description import TranslationDescription
from triptych.preprocessing.text import with_prefix
from triptych.preprocessing.tokens import ControlTokens, pad
from triptych.scoring.scripts import fitting_bleu_tokenizer


@dataclass(frozen=True)
class SentencePairs:
    sources: TokenStore
    targets: TokenStore
    control: ControlTokens

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each pair's longer side, with its end token."""
        return np.maximum(self.sources.lengths, self.targets.lengths) + 1

    def __call__(self, rows: np.ndarray) -> Batch:
        source, target = self.sources.take(rows), self.targets.take(rows)
        return {
            "source": pad(source, self.control, end=True),
            "target": pad(target, self.control, start=True),
            "expected": pad(target, self.control, end=True),
        }


class TranslationData(TextDataModule[TranslationOptions]):
    options_type = TranslationOptions
    input_type = target_type = pa.string()
    unit = "tokens"

    def reader(self, description: TranslationDescription | None = None) -> TranslationReader:
        reader = TranslationReader(self.options)
        if description:
            reader.source_lang = reader.source_lang or description.source_lang
            reader.target_lang = reader.target_lang or description.target_lang
        return reader

    @cached_property
    def pairs(self) -> SentencePairs:
        return SentencePairs(TokenStore(self.folder, "input"), TokenStore(self.folder, "target"), self._control)

    @cached_property
    def plan(self) -> TokenPlan:
        rows, lengths = self.corpus.splits["train"], self.pairs.lengths
        rows = rows[lengths[rows] <= self.options.max_length]
        return TokenPlan(rows, self.options.batch_tokens, lengths[rows], self.pairs.targets.lengths[rows] + 1)

    def encoded(self, rows: np.ndarray) -> Batch:
        return {"inputs": self.pairs.sources.take(rows), "targets": self.pairs.targets.take(rows)}

    def _lengths(self) -> np.ndarray:
        return self.pairs.sources.lengths

    def _training_collate(self) -> SentencePairs:
        return self.pairs

    def _encode(
        self, folder: Path, reader: TranslationReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[TranslationDescription, dict[str, Any]]:
        options, train, warn = self.options, corpus.splits["train"], reader.report.warn
        tokenizer, prefix = self._write_tokenizer(folder, corpus, ["input", "target"]), self._prefix(reader)
        sources = (with_prefix(prefix, source) for source in corpus.stream("input"))
        pairs = SentencePairs(
            write_tokens(folder, "input", encode_column(tokenizer, sources, "sources", warn)),
            write_tokens(folder, "target", encode_column(tokenizer, corpus.stream("target"), "targets", warn)),
            self._control,
        )
        too_long = pairs.lengths > options.max_length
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
            control=self._control,
        )
        return description, {
            "source_lang": reader.source_lang,
            "target_lang": reader.target_lang,
            "prefix": prefix,
            "bleu_tokenizer": description.bleu_tokenizer,
            "vocabulary_size": len(tokenizer),
            "max_length": options.max_length,
            "truncated": {"examples": int(too_long.sum())},
            "lengths": {"source": percentiles(pairs.sources.lengths), "target": percentiles(pairs.targets.lengths)},
        }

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
