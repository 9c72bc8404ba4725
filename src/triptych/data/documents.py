from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from triptych.data.classes import describe_classes
from triptych.data.corpus import Corpus, CorpusFacts
from triptych.data.loading import Batch
from triptych.data.options import DocumentOptions
from triptych.data.plan import ExamplePlan
from triptych.data.readers.documents import DocumentReader
from triptych.data.text_module import TextDataModule, encode_column
from triptych.data.token_store import TokenStore, percentiles, write_tokens
from triptych.errors import require
from triptych.preprocessing.description import DocumentDescription
from triptych.preprocessing.tokens import Tokens, both_ends


@dataclass(frozen=True)
class DocumentCollate:
    corpus: Corpus
    tokens: TokenStore
    description: DocumentDescription
    options: DocumentOptions

    def __call__(self, rows: np.ndarray) -> Batch:
        documents = [self._augment(tokens) for tokens in self.tokens.take(rows)]
        targets = self.description.classes.targets(self.corpus.take("target", rows))
        return {"inputs": self.description.batch(documents), "targets": targets.float()}

    def _augment(self, tokens: np.ndarray) -> Tokens:
        options = self.options
        if options.token_dropout:
            kept = tokens[(torch.rand(len(tokens)) >= options.token_dropout).numpy()]
            tokens = kept if len(kept) else tokens
        length = min(options.train_crop or options.max_length, self.description.room)
        if options.long_documents == "ends" and not options.train_crop:
            return both_ends(tokens, length)
        anywhere = options.train_crop or options.long_documents == "windows"
        start = int(torch.randint(len(tokens) - length + 1, ())) if anywhere and len(tokens) > length else 0
        return tokens[start : start + length]


class DocumentData(TextDataModule[DocumentOptions]):
    options_type = DocumentOptions
    input_type, target_type = pa.string(), pa.list_(pa.string())

    def reader(self, description: DocumentDescription | None = None) -> DocumentReader:
        return DocumentReader(self.options, description.classes if description else None)

    @cached_property
    def tokens(self) -> TokenStore:
        return TokenStore(self.folder, "input")

    @cached_property
    def plan(self) -> ExamplePlan:
        rows = self.corpus.splits["train"]
        return ExamplePlan(rows, self.options.batch_size, self.tokens.lengths[rows])

    def encoded(self, rows: np.ndarray) -> Batch:
        return {"inputs": self.tokens.take(rows)}

    def _lengths(self) -> np.ndarray:
        return self.tokens.lengths

    def _training_collate(self) -> DocumentCollate:
        return DocumentCollate(self.corpus, self.tokens, self.description, self.options)

    def _encode(
        self, folder: Path, reader: DocumentReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[DocumentDescription, dict[str, Any]]:
        options = self.options
        classes, details = describe_classes(reader, corpus, facts)
        tokenizer = self._write_tokenizer(folder, corpus, ["input"])
        description = DocumentDescription(
            vocabulary_size=len(tokenizer),
            max_length=options.max_length,
            long_documents=options.long_documents,
            text_columns=reader.report.columns.get("text", []),
            classes=classes,
            control=self._control,
        )
        require(description.room >= 1, "data.max_length leaves no room between this model's start and end tokens.")
        encoded = encode_column(tokenizer, corpus.stream("input"), "texts", reader.report.warn)
        lengths = write_tokens(folder, "input", encoded).lengths
        excess = (lengths - description.room).clip(0)
        truncated = {"examples": int(np.count_nonzero(excess)), "token_share": float(excess.sum() / lengths.sum())}
        if truncated["examples"] and options.long_documents == "truncate":
            reader.report.warn(
                f"{truncated['examples']:,} documents are cut to {options.max_length:,} tokens, which loses "
                f"{truncated['token_share']:.1%} of all tokens. To read them whole, set --data.long_documents windows."
            )
        text = {"vocabulary_size": len(tokenizer), "max_length": options.max_length, "truncated": truncated}
        return description, {**details, **text, "lengths": {"text": percentiles(lengths)}}
