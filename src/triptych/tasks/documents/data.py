"""Labelled documents, from a table or from a folder for each class."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from triptych._support.places import cache_root
from triptych.data.corpus import Corpus, CorpusFacts, TokenStore, percentiles, write_tokens
from triptych.data.files import columns
from triptych.data.files.kinds import is_text_file
from triptych.data.files.table import HeaderHint, Row, Table, columns_meant
from triptych.data.files.text import join_fields, read_document
from triptych.data.loader import Batch
from triptych.data.marks import unordered
from triptych.data.module import Length
from triptych.data.plan import ExamplePlan
from triptych.data.reader import Example
from triptych.data.sources import Source
from triptych.errors import InputError, listing, require
from triptych.nn.tokens import Tokens, both_ends
from triptych.tasks.classification.labelling_reader import LabellingReader
from triptych.tasks.classification.summary import describe_classes
from triptych.tasks.documents.config import DocumentOptions
from triptych.tasks.documents.model import DocumentDescription
from triptych.tasks.documents.pairs import Pair, joined, kept_places
from triptych.tasks.text import TextDataModule, encode_column

NEWSGROUPS = "sklearn:20newsgroups"


def newsgroups_source() -> Source:
    """Opens 20 Newsgroups, split by date and with its headers, as published scores use it."""
    return Source({split: [_newsgroups_table(split)] for split in ("train", "test")}, [NEWSGROUPS])


def _newsgroups_table(split: str) -> Table:
    from sklearn.datasets import fetch_20newsgroups

    try:
        posts = fetch_20newsgroups(data_home=cache_root() / "sklearn", subset=split, shuffle=False, n_retries=1)
    except OSError as error:
        raise InputError(f"20 Newsgroups cannot be downloaded ({error}): give a copy as --data.path.") from error

    def rows() -> Iterator[Row]:
        for number, (text, label) in enumerate(zip(posts.data, posts.target, strict=True), 1):
            yield Row(f"20 Newsgroups ({split}), post {number}", {"text": text, "label": posts.target_names[label]})

    return Table(f"20 Newsgroups ({split})", ["text", "label"], rows)


class DocumentReader(LabellingReader[DocumentOptions]):
    task, input_role = "documents", "text"
    reads_pairs: bool | None = None
    """It is None until the model or the first table has settled it."""

    @cached_property
    def source(self) -> Source:
        return newsgroups_source() if self.options.path == NEWSGROUPS else super().source

    @property
    def header_hint(self) -> HeaderHint:
        named = self._named_columns("text_column", "pair_column", "label_column")
        return columns.header_hint(columns.TEXT, columns.LABEL, columns.PAIRS, chosen=named)

    def _lookahead(self) -> Self:
        reader = super()._lookahead()
        reader.reads_pairs = self.reads_pairs
        return reader

    def _input_columns(self, table: Table) -> list[str]:
        """Chooses the text columns. If the model reads pairs, the last one holds the second text."""
        chosen, second = (self._chosen(name, table) for name in ("text_column", "pair_column"))
        may_pair = self.reads_pairs is not False and self.options.detect_layout
        if may_pair and chosen is None and second is None and (pair := columns.obvious_pair(table)):
            chosen, second = [pair[0]], pair[1]
        if self.reads_pairs not in (None, second is not None):
            raise InputError(
                f"{table.name}: this model reads pairs, so give --data.text_column and --data.pair_column."
                if self.reads_pairs
                else "This model was trained on single texts: leave out --data.pair_column."
            )
        self.reads_pairs = second is not None
        last = [] if second is None else columns.chosen_columns(table, [second], "--data.pair_column")  # type: ignore[list-item]
        rest = replace(table, columns=[name for name in table.columns if chosen is not None or name not in last])
        taken = [*self._named_labels(table), *columns_meant(str(self.options.group_column), table.columns)]
        names = columns.choose_text_columns(
            rest, chosen, "--data.text_column", self.reading.unsettled, "--data.pair_column", taken
        )
        require(not set(last) & set(names), f"The column {listing(last)} cannot be both texts of a pair.")
        return [*names, *last]

    def _roles(self, inputs: list[str]) -> dict[str, list[str]]:
        return {"text": inputs[:-1], "pair": inputs[-1:]} if self.reads_pairs else {"text": inputs}

    def _row_input(self, table: Table, values: list[Any]) -> list[Any]:
        return values

    def _is_example(self, file: Path) -> bool:
        return is_text_file(file)

    def _load(self, raw: Path | list[Any]) -> str:
        if isinstance(raw, Path):
            require(not self.reads_pairs, "it is one text, and this model reads pairs from a table")
            text = read_document(raw, reading=self.reading)
        else:
            require(not any(isinstance(value, dict | list | bytes) for value in raw), "its text is not a string")
            text = Pair.of(raw) if self.reads_pairs else join_fields(raw)
            require(all(text.split("\t")) or not self.reads_pairs, "one text of its pair is empty")
        require(text, "it has no text")
        return text


class DocumentData(TextDataModule[DocumentOptions, DocumentDescription]):
    task = "documents"
    options_type = DocumentOptions
    fine_tuning = Length(steps=750, fewest_epochs=3, most_epochs=8)
    target_type = pa.list_(pa.string())

    def reader(self, description: DocumentDescription | None = None) -> DocumentReader:
        reader = DocumentReader(self.options, description.classes if description else None)
        if description and description.text_columns:
            reader.familiar_columns["text_column"] = description.text_columns
        if description and (description.pair_column or not description.may_read_pairs):
            reader.reads_pairs = bool(description.pair_column)
            reader.familiar_columns["pair_column"] = description.pair_column
        return reader

    @cached_property
    def tokens(self) -> TokenStore:
        return TokenStore(self.folder, "input")

    @cached_property
    def plan(self) -> ExamplePlan:
        rows = self.corpus.splits["train"]
        return ExamplePlan(rows, self.options.batch_size, self.tokens.lengths[rows])

    @property
    def lengths(self) -> np.ndarray:
        return self.tokens.lengths

    @property
    def training_lengths(self) -> np.ndarray:
        return np.minimum(self.lengths * (1 - self.options.token_dropout), self._longest_in_training)

    @property
    def _longest_in_training(self) -> int:
        options, room = self.options, self.description.room
        return room if self.description.pair_column else min(options.train_crop or options.max_length, room)

    @property
    def is_augmented(self) -> bool:
        return bool(self.options.token_dropout or self.options.train_crop)

    def marks(self, examples: list[Example]) -> list[list[int]]:
        texts = [example.input for example in examples]
        if not texts or not isinstance(texts[0], Pair):
            room = self.options.max_length - (self.inherited.description.template.added if self.inherited else 0)
            return self.text_marks(texts, max(1, room) if self.options.long_documents == "truncate" else None)
        sides = iter(self.text_marks([side for text in texts for side in text.split("\t")]))
        return [
            list(map(unordered, zip(first, second, strict=True))) for first, second in zip(sides, sides, strict=True)
        ]

    def examples(self, rows: np.ndarray) -> Iterator[Example]:
        kind = Pair if self.description.pair_column else str
        return (example._replace(input=kind(example.input)) for example in super().examples(rows))

    def collate(self, rows: np.ndarray) -> Batch:
        documents = [self._augment(tokens) for tokens in self.tokens.take(rows)]
        targets = self.description.classes.targets(self.corpus.take("target", rows))
        return {"inputs": self.description.batch(documents), "targets": targets.float()}

    def _augment(self, tokens: np.ndarray) -> Tokens:
        options, data = self.options, self.description
        if options.token_dropout:
            is_separator = np.isin(tokens, data.template.between)
            kept = tokens[(torch.rand(len(tokens)) >= options.token_dropout).numpy() | is_separator]
            tokens = kept if len(kept) else tokens
        if data.pair_column:
            return tokens[kept_places(tokens, data.room, data.control)]
        length = self._longest_in_training
        if options.long_documents == "ends" and not options.train_crop:
            return both_ends(tokens, length)
        anywhere = options.train_crop or options.long_documents == "windows"
        if not anywhere or len(tokens) <= length:
            return data.template.cut(tokens, length)
        start = int(torch.randint(len(tokens) - length + 1, ()))
        return tokens[start : start + length]

    def describe(
        self, folder: Path, reader: DocumentReader, corpus: Corpus, facts: CorpusFacts
    ) -> tuple[DocumentDescription, dict[str, Any]]:
        options = self.options
        classes, details = describe_classes(reader, corpus, facts)
        tokenizer = self.write_tokenizer(folder, corpus, ["input"])
        description = DocumentDescription(
            vocabulary_size=len(tokenizer),
            max_length=options.max_length,
            long_documents=options.long_documents,
            text_columns=reader.report.columns.get("text", []),
            pair_column=reader.report.columns.get("pair", [None])[0],
            classes=classes,
            control=self.control,
        )
        require(description.room >= 1, "data.max_length leaves no room between this model's start and end tokens.")
        texts = corpus.stream("input")
        if description.pair_column:
            require(
                options.long_documents == "truncate", "A long pair is cut, so data.long_documents must be truncate."
            )
            require(description.room >= 4, "data.max_length leaves no room for both texts of a pair.")
            texts = (side for text in texts for side in text.split("\t"))
        if prompt := description.template.prompt:
            step = 2 if description.pair_column else 1  # A pair's second text gets no prompt.
            texts = (text if number % step else prompt + text for number, text in enumerate(texts))
        encoded = encode_column(tokenizer, texts, "texts", reader.report.warn)
        if description.pair_column:
            encoded = (joined(*sides, self.control) for sides in zip(encoded, encoded, strict=True))
        lengths = write_tokens(folder, "input", encoded).lengths
        excess = (lengths - description.room).clip(0)
        truncated = {"examples": int(np.count_nonzero(excess)), "token_share": float(excess.sum() / lengths.sum())}
        if truncated["examples"] and options.long_documents == "truncate":
            way = "raise --data.max_length" if description.pair_column else "set --data.long_documents windows"
            reader.report.warn(
                f"{truncated['examples']:,} documents are cut to {options.max_length:,} tokens, which loses "
                f"{truncated['token_share']:.1%} of all tokens. To read them whole, {way}."
            )
        text = {"vocabulary_size": len(tokenizer), "max_length": options.max_length, "truncated": truncated}
        return description, {**details, **text, "lengths": {"text": percentiles(lengths)}}
