"""What the data decides about a model. It is saved with the run, and the user never types it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from triptych.preprocessing.images import ImageFormat
from triptych.preprocessing.tokens import OWN_CONTROL, ControlTokens, Tokens, pad

Label = str | bool | int | float
LongDocuments = Literal["truncate", "ends", "windows"]


def label_key(label: Label) -> str:
    """The text that identifies a label, so that 7 in a spreadsheet and "7" in a CSV file are one class."""
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


@dataclass(frozen=True)
class Classes:
    labels: list[Label]
    """As the data writes them, in the order of the model's outputs. A pretrained model without a head has none."""
    counts: list[int]
    """Training examples of each class."""
    examples: int
    """Training examples in all."""
    multilabel: bool

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def keys(self) -> list[str]:
        return list(map(label_key, self.labels))

    @cached_property
    def index(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def targets(self, keys: list[list[str]]) -> Tensor:
        """(examples, classes), True at each example's labels."""
        targets = torch.zeros(len(keys), len(self), dtype=torch.bool)
        rows = [row for row, labels in enumerate(keys) for _ in labels]
        targets[rows, [self.index[key] for labels in keys for key in labels]] = True
        return targets


@dataclass(frozen=True, kw_only=True)
class TranslationDescription:
    task: Literal["translation"] = "translation"
    vocabulary_size: int
    max_length: int
    source_lang: str | None
    target_lang: str | None
    bleu_tokenizer: str
    prefix: str = ""
    """What is put before every source, such as T5's "translate English to German: "."""
    control: ControlTokens = OWN_CONTROL


@dataclass(frozen=True, kw_only=True)
class DocumentDescription:
    task: Literal["documents"] = "documents"
    vocabulary_size: int
    max_length: int
    long_documents: LongDocuments
    text_columns: list[str]
    classes: Classes
    control: ControlTokens = OWN_CONTROL

    @property
    def room(self) -> int:
        """The most tokens of a document's own."""
        return self.max_length - 2 * self.control.frame_documents

    def batch(self, documents: Sequence[Tokens]) -> Tensor:
        return pad(documents, self.control, start=self.control.frame_documents, end=self.control.frame_documents)


@dataclass(frozen=True, kw_only=True)
class ImageDescription:
    task: Literal["images"] = "images"
    image: ImageFormat
    image_column: str | None
    classes: Classes


@dataclass(frozen=True, kw_only=True)
class LanguageModelDescription:
    task: Literal["language_model"] = "language_model"
    vocabulary_size: int
    max_length: int
    text_columns: list[str]
    control: ControlTokens = OWN_CONTROL


Description = TranslationDescription | DocumentDescription | ImageDescription | LanguageModelDescription
