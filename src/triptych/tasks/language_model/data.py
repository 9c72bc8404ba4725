"""A language model's DataModule, which packs passages of text into windows of tokens."""

import hashlib
import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triptych._support import atomic
from triptych.data.corpus import Corpus, CorpusFacts, TokenStore, write_tokens
from triptych.data.loader import Batch
from triptych.data.plan import ExamplePlan, Shard, evaluation_shards
from triptych.data.reader import Example
from triptych.data.running_text import Stretch, stretches
from triptych.data.shards import Shards
from triptych.data.text_shards import tokenized
from triptych.data.tokenizer import ORIGINAL_FILE, TOKENIZER_FILE, Tokenizer
from triptych.errors import require
from triptych.nn.tokens import ControlTokens
from triptych.pretrained.lone_tokenizer import locate_tokenizer, tokenizer_files
from triptych.tasks.language_model.config import LanguageOptions
from triptych.tasks.language_model.model import LanguageModelDescription, inputs_and_targets, pack
from triptych.tasks.language_model.published import borrowed_tokenizer
from triptych.tasks.language_model.reader import STARTS, MarkedTextReader, TextReader
from triptych.tasks.text import TextDataModule

logger = logging.getLogger(__name__)
_TOKENS_IN_EVALUATION_BATCH = 8192


class LanguageData(TextDataModule[LanguageOptions, LanguageModelDescription]):
    """The corpus holds passages. The rows of a batch are windows, which each split's passages are packed into."""

    task = "language_model"
    options_type, reader_type = LanguageOptions, MarkedTextReader
    is_running_text = True
    unit = "tokens"

    @property
    def preparation_settings(self) -> dict[str, Any]:
        if not (name := self.options.tokenizer):
            return super().preparation_settings
        require(not self.inherited, "data.tokenizer cannot be set: model.pretrained has its tokenizer.")
        contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in tokenizer_files(locate_tokenizer(name))]
        return super().preparation_settings | {"tokenizer": contents}

    @cached_property
    def summary(self) -> dict[str, Any]:
        return super().summary | ({"token_kind": "subwords"} if self.options.tokenizer else {})

    @cached_property
    def windows(self) -> TokenStore:
        return TokenStore(self.folder, "window")

    @cached_property
    def plan(self) -> ExamplePlan:
        rows = self._window_rows("train")
        if len(rows) > 1 and self.windows.lengths[rows[-1]] <= self.options.max_length:
            rows = rows[:-1]  # Every batch then holds full windows.
        per_batch = max(1, self.options.batch_tokens // self.options.max_length)
        return ExamplePlan(rows, per_batch, units=self.windows.lengths[rows] - 1)

    def evaluation_shards(self, split: str, rank: int, ranks: int) -> list[Shard]:
        per_batch = max(1, _TOKENS_IN_EVALUATION_BATCH // self.options.max_length)
        return evaluation_shards(self._window_rows(split), per_batch, rank, ranks)

    def evaluation_examples(self, rows: np.ndarray) -> list[Example]:
        """Returns these windows as examples in which every token is scored."""
        return [Example("", window, 0) for window in self.windows.take(rows)]

    def collate(self, rows: np.ndarray) -> Batch:
        windows = self._shifted(rows) if self.options.shift_windows else self.windows.take(rows)
        return dict(zip(("inputs", "targets"), inputs_and_targets(windows), strict=True))

    def _shifted(self, rows: np.ndarray) -> list[np.ndarray]:
        """Shifts each window a random way into the next. The last window of the training split stays as it is."""
        following, windows = np.minimum(rows + 1, self._last_training_window), []
        for own, after, moves in zip(*map(self.windows.take, (rows, following)), following > rows, strict=True):
            shift = int(torch.randint(len(after) - 1, ())) * moves
            windows.append(np.concatenate([own[shift:], after[1 : shift + 1]]))
        return windows

    @cached_property
    def _last_training_window(self) -> int:
        return self._window_rows("train")[-1]

    def _window_rows(self, split: str) -> np.ndarray:
        counts = self.summary["windows"]
        first = sum(list(counts.values())[: list(counts).index(split)])
        return np.arange(first, first + counts[split])

    def describe(
        self, folder: Path, reader: TextReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[LanguageModelDescription, dict[str, Any]]:
        tokenizer, control = self._write_vocabulary(folder, corpus)
        description = LanguageModelDescription(
            vocabulary_size=len(tokenizer),
            max_length=self.options.max_length,
            text_columns=reader.report.columns.get("text", []),
            control=control,
            generation=self.generation,
        )
        counts, tokens = dict.fromkeys(corpus.splits, 0), dict.fromkeys(corpus.splits, 0)

        shards, (for_tokens, placed) = Shards(folder), itertools.tee(self._stretches(corpus))
        encoded = tokenized(shards, folder / TOKENIZER_FILE, (stretch for _, stretch in for_tokens))

        def windows() -> Iterator[np.ndarray]:
            for split, own in itertools.groupby(zip(encoded, placed, strict=True), lambda pair: pair[1][0]):
                passages = ((ids, stretch.starts_document) for ids, (_, stretch) in own)
                most = (split == "train" and self.options.max_tokens) or math.inf
                for window in pack(passages, description.max_length, control.end, None, description.opening):
                    if tokens[split] + description.max_length <= most:
                        counts[split] += 1
                        tokens[split] += len(window) - 1
                        yield window

        with closing(encoded):
            write_tokens(folder, "window", windows())
        shards.remove_all()
        if shards.reused:
            logger.info(f"Kept {shards.reused:,} shards of tokens from an earlier attempt.")
        if tokens["train"] + description.max_length <= (self.options.max_tokens or 0):
            reader.report.warn(f"The text gives only {tokens['train']:,} of the training tokens of data.max_tokens.")
        sizes = {"vocabulary_size": len(tokenizer), "max_length": description.max_length}
        return description, {**sizes, "tokens": tokens, "windows": counts}

    def _stretches(self, corpus: Corpus) -> Iterator[tuple[str, Stretch]]:
        """Yields each with its split. A run of an older format has encoded each passage alone."""
        for split, rows in corpus.splits.items():
            starts = (place == STARTS for place in corpus.stream("target", rows))
            passages = zip(corpus.stream("input", rows), starts, strict=True)
            found = itertools.starmap(Stretch, passages) if self.options.rules == 2 else stretches(passages)
            yield from ((split, stretch) for stretch in found)

    def _write_vocabulary(self, folder: Path, corpus: Corpus) -> tuple[Tokenizer, ControlTokens]:
        if not (name := self.options.tokenizer):
            return self.write_tokenizer(folder, corpus, ["input"], keep_layout=True), self.control
        tokenizer, control = borrowed_tokenizer(name, locate_tokenizer(name))
        atomic.write_text(folder / TOKENIZER_FILE, tokenizer.to_json())
        if tokenizer.original:
            (folder / ORIGINAL_FILE).write_bytes(tokenizer.original)
        return tokenizer, control
