import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from triptych._support.hardware import full_precision
from triptych.data.files.columns import PAIRS, choose_text_columns, chosen_columns, header_hint, obvious_pair
from triptych.data.files.table import HeaderHint, Table, match_column
from triptych.data.files.text import join_fields, read_document
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, listing, require
from triptych.models.inputs import InputReader
from triptych.models.predictor import BATCH_SIZE, Card, OnnxGraph
from triptych.models.subjects import Labels, Subject, encode_spans, one_hot
from triptych.nn.tokens import Tokens, both_ends
from triptych.tasks.classification.predictor import Classifier
from triptych.tasks.documents.config import DocumentClassifierConfig, LongDocuments
from triptych.tasks.documents.model import DocumentClassifier, DocumentDescription
from triptych.tasks.documents.pairs import Pair, joined, kept_places, separators

logger = logging.getLogger(__name__)


class _TruncatedTokens(list[int]):
    """The tokens that truncation keeps of a long document, with its text for the modes that read further."""

    def __init__(self, tokens: list[int], text: str) -> None:
        super().__init__(tokens)
        self.text = text


class DocumentInputs(InputReader):
    """A pair comes from two columns, or from a line with a tab in it."""

    takes_pairs = True

    def header_hint(self) -> HeaderHint:
        return HeaderHint(super().header_hint().names | header_hint(PAIRS, chosen=[self.pair_column]).names)

    def input_columns(self, table: Table) -> list[str]:
        data = self.description
        require(data.may_read_pairs or not self.pair_column, "--pair_column is for a model that reads pairs.")
        if self.pair_column:
            second = chosen_columns(table, [self.pair_column], "--pair_column")
            rest = replace(table, columns=[name for name in table.columns if name not in second])
            among = table if self.column else rest
            names = [*choose_text_columns(among, self.column, "--column", self.reading.unsettled), *second]
        else:
            is_familiar = self.column or (data.pair_column and set(data.input_columns) <= set(table.columns))
            names = obvious_pair(table) if data.may_read_pairs and not is_familiar else []
            if data.pair_column and not (names or is_familiar or table.has_header) and len(table.columns) == 2:
                names = table.columns
        is_pair = bool(names or data.pair_column)
        names = names or super().input_columns(table)
        require(names[1:] or not is_pair, f"{table.name}: this model reads pairs, so give --column and --pair_column.")
        self._has_pairs[table.name] = is_pair
        return names

    def from_cells(self, table: Table, place: str, cells: list[Any]) -> str:
        text = super().from_cells(table, place, cells)
        return Pair.of(cells) if text and self._has_pairs[table.name] else text

    @cached_property
    def _has_pairs(self) -> dict[str, bool]:
        return {}


class DocumentPredictor(Classifier[DocumentClassifierConfig, DocumentDescription]):
    """Takes strings, paths of text files, pairs of strings, or rows that hold the text columns of training."""

    config_type = DocumentClassifierConfig
    description_type = DocumentDescription
    reader_type = DocumentInputs
    network_type = DocumentClassifier
    options = ("top_k", "long_documents")
    card = Card("text-classification", "A document classifier", '"A text to classify."')
    tokenizer: Tokenizer

    def encode(self, inputs: list[Any], first: int = 1) -> list[Any]:
        texts = [self.text_of(item, number) for number, item in enumerate(inputs, first)]
        whole = list(map(self._sides, texts))
        starts = [[self.needed_text(side, "truncate") for side in sides] for sides in whole]
        encoded = iter(self.tokenizer.encode([side for sides in starts for side in sides]))

        def tokens(text: str, sides: list[str]) -> list[int]:
            if sides[1:]:
                return joined(next(encoded), next(encoded), self.description.control)
            return next(encoded) if len(sides[0]) == len(text) else _TruncatedTokens(next(encoded), text)

        return list(map(tokens, (sides[0] for sides in whole), starts))

    def _sides(self, text: str) -> list[str]:
        """Returns the text, or both texts of a pair, behind the model's prompt. A blank text stays blank."""
        first, *second = text.split("\t") if isinstance(text, Pair) else [text]
        return [text and self.description.template.prompt + first, *second]

    def embed(self, inputs: Iterable[Any], *, batch_size: int = BATCH_SIZE, **options: Any) -> Tensor:
        """Embeds texts. A sentence-transformers model gives the same vectors as in that library."""
        vectors = super().embed(inputs, batch_size=batch_size, **options)
        if not self.description.vector_steps:
            return vectors
        with torch.no_grad(), full_precision(self.device):
            return self.network.pool(vectors.to(self.device)).cpu()

    def needed_text(self, text: str, mode: str) -> str:
        """Cuts off the part of a document that the model will not read, so that it need not be tokenised."""
        size = self.description.room
        if mode == "truncate" and self.description.template.keeps_end:
            return self.tokenizer.shorten(text, tail=size)
        return text if mode == "windows" else self.tokenizer.shorten(text, size, size if mode == "ends" else 0)

    def features(
        self,
        encoded: Sequence[Tokens],
        batch_size: int = BATCH_SIZE,
        *,
        long_documents: str | None = None,
        through: Any = None,
    ) -> Tensor:
        mode = long_documents or self.description.long_documents
        modes = get_args(LongDocuments)
        require(mode in modes, f"long_documents must be one of {listing(modes)}, not {mode!r}.")
        windows = [self.windows(tokens, mode) for tokens in encoded]
        vectors = self.in_batches(
            [window for document in windows for window in document],
            batch_size,
            lambda batch: (through or self.network.features)(self.description.batch(batch).to(self.device)),
        )
        return torch.stack([group.mean(0) for group in torch.stack(vectors).split(list(map(len, windows)))])

    def windows(self, tokens: Tokens, mode: str) -> Sequence[Tokens]:
        """Gives the runs of tokens that the network is given for a document."""
        if isinstance(tokens, _TruncatedTokens) and mode != "truncate":
            (tokens,) = self.tokenizer.encode([self.needed_text(tokens.text, mode)])
        size, control = self.description.room, self.description.control
        if len(tokens) <= size or control.end not in tokens:
            return self._runs(tokens, mode)
        require(mode == "truncate", "A long pair is cut, so long_documents must be truncate.")
        if self.warns:
            self.warns = False
            logger.warning(f"Pairs longer than {size:,} tokens lose a part of their longer text.")
        return [np.asarray(tokens)[kept_places(tokens, size, control)].tolist()]

    def _runs(self, tokens: Tokens, mode: str) -> Sequence[Tokens]:
        if len(tokens) <= (size := self.description.room):
            return [tokens]
        if mode == "ends":
            return [both_ends(tokens, size)]
        if mode == "windows":
            # Windows of equal length weigh the same in the mean, and none is a stub of a few tokens.
            return np.array_split(np.asarray(tokens), math.ceil(len(tokens) / size))
        if self.warns:
            self.warns = False
            side = "end" if self.description.template.keeps_end else "start"
            logger.warning(
                f"Documents longer than {size:,} tokens are classified from their {side}: "
                "use --long_documents windows to read them whole."
            )
        return [self.description.template.cut(tokens, size)]

    def text_of(self, item: object, number: int = 1) -> str:
        """Returns an input's text, as a `Pair` if the input holds two texts."""
        data = self.description
        if isinstance(item, Mapping):
            names = data.input_columns or ["text"]
            item = [item[match_column(name, list(item), f"Input {number}")] for name in names]
            return Pair.of(item) if data.pair_column else join_fields(item)
        if isinstance(item, PathLike):
            item = read_document(Path(item))
        # Most published models with one output rank passages for a query.
        splits_at_tab = data.pair_column or (data.may_read_pairs and data.classes.scale)
        if isinstance(item, Pair) or (splits_at_tab and isinstance(item, str) and item.strip().count("\t") == 1):
            item = item.split("\t") if isinstance(item, Pair) else item.strip().split("\t")
        if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(side, str) for side in item):
            require(data.may_read_pairs, f"Input {number} is a pair, and this model was trained on single texts.")
            return Pair.of(item)
        if item is None or isinstance(item, str):
            text = join_fields([item])
            require(not (text and data.pair_column), f"Input {number} is not a pair: give two texts, a tab apart.")
            return text
        raise InputError(
            f"Input {number} is of type {type(item).__name__}: give a string, a Path, a pair or a dict of columns."
        )

    def subject(self, item: Any) -> Subject:
        self.require_part("has_cls")
        data, network = self.description, self.network
        is_pair = isinstance(text := self.text_of(item), Pair)
        sides = [self.needed_text(side, data.long_documents) for side in self._sides(text)]
        encoded, spans = zip(*(encode_spans(self.tokenizer, side) for side in sides), strict=True)
        ids = joined(encoded[0], encoded[1], data.control) if is_pair else encoded[0]
        should_warn, self.warns = self.warns and len(ids) > data.room, self.warns and len(ids) <= data.room
        unknown = [[token == self.tokenizer.unknown for token in side] for side in encoded]
        if is_pair:
            kept: Any = kept_places(ids, data.room, data.control)
            between = Labels.control(*["[SEP]"] * len(separators(data.control)))
            first, second = map(Labels.from_spans, sides, spans, unknown)
            whole = first + between + second
            labels = Labels([whole.items[i] for i in kept])
        else:
            kept = self._runs(np.arange(len(ids)), data.long_documents)[0]
            labels = Labels.from_spans(sides[0], [spans[0][i] for i in kept], [unknown[0][i] for i in kept])
        if should_warn:
            logger.warning(
                f"A document has more tokens than the model reads at once, and only {len(kept):,} are shown."
            )
        tokens = torch.tensor([ids[i] for i in kept])
        template = data.template
        opening, closing = ["[CLS]"] * (len(template.before) + network.adds_cls), ["[SEP]"] * len(template.after)
        labels = Labels.control(*opening) + labels + Labels.control(*closing)
        pooled = (torch.arange(len(labels)) >= template.unpooled).float()
        readout = one_hot(0, len(labels)) if network.has_cls else pooled / pooled.sum().clamp(min=1)

        def without(masks: list[Tensor]) -> Tensor:
            is_text = ~torch.isin(tokens, torch.tensor(template.between, dtype=tokens.dtype))
            return data.batch([tokens[~is_text.masked_scatter(is_text, mask)].tolist() for mask in masks])

        subject = self._subject(item, data.batch([tokens.tolist()]), labels, readout, without)
        if len(kept) == len(ids):
            return subject
        if data.long_documents == "windows" and not is_pair:
            return replace(
                subject, cut=f"The model averages over windows, and this is only the first, of {len(kept):,} tokens."
            )
        return replace(subject, cut=f"The input is cut: the model reads {len(kept):,} of its tokens.")

    def onnx_graph(self) -> OnnxGraph:
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=self.description.max_length)}
        usage = (
            "`tokens`: int64 (batch, length), the ids that `tokenizer.json` gives with `encode_special_tokens` on, cut "
            "to `max_length` and padded on the right with `control.pad`"
        )
        if self.description.control.template:
            usage += ". `control.template` has the ids to put `before` and `after` a text, and `between` two"
        elif self.description.pair_column:
            usage += ". Between the texts of a pair, `control.end` stands `control.separators` times"
        return self._graph(OnnxGraph(self._calibrated(), "tokens", torch.full((3, 2), 5), axes, usage))
