"""Holds one input as the network reads it, with each token labelled by its text and not by a tokenizer's symbol."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import regex
import torch
from torch import Tensor

from triptych.data.tokenizer import Tokenizer
from triptych.errors import require

Span = tuple[int, int]
CUT = " … "
"""This gap marks where text was left out."""
UNKNOWN = "\ufffc"
"""This character ends the label of an unknown token."""
# Chinese and Japanese mark no words, so their characters join none.
_LETTERS = rf"(?:(?![\u3040-\u9fff])[\p{{L}}\p{{N}}{UNKNOWN}]\p{{M}}*)+"
_WORD = regex.compile(rf"{_LETTERS}(?:(?:['\u2019]|(?<=\d)[.,](?=\d)){_LETTERS})*")
"""An apostrophe between letters is inside a word, and so is a point or comma between digits."""


class Label(NamedTuple):
    text: str
    gap: str = ""
    """The white space before the token."""
    is_control: bool = False
    """A control token, such as [CLS], is no part of the text."""
    shared: int = 0
    """This many leading characters also belong to the previous token, since the two split a character's bytes."""

    @property
    def shown(self) -> str:
        """Returns the text with white space and unprintable characters made visible."""
        return self.piece(0) or "␣"

    def piece(self, start: int) -> str:
        """Returns the visible text from the character at `start` on."""
        return "".join(map(_visible, regex.findall(r"\X", self.text[start:]))).replace(UNKNOWN, "<unk>")


def _visible(character: str) -> str:
    """Returns a visible form of one grapheme, which may be several code points, as a joined emoji is."""
    if character.isspace():
        return "↵" if character[0] in "\r\n" else "⇥" if character == "\t" else "␣"
    return character if any(map(str.isprintable, character)) else "".join(f"<U+{ord(c):04X}>" for c in character)


@dataclass(frozen=True)
class Labels:
    items: Sequence[Label]

    def __len__(self) -> int:
        return len(self.items)

    def __add__(self, other: Self) -> Self:
        return type(self)([*self.items, *other.items])

    @property
    def texts(self) -> list[str]:
        return [label.shown for label in self.items]

    @property
    def running_text(self) -> str:
        return "".join(label.gap + label.text[label.shared :] for label in self.items).replace(UNKNOWN, "<unk>")

    @classmethod
    def control(cls, *names: str) -> Self:
        return cls([Label(name, " ", is_control=True) for name in names])

    @classmethod
    def from_spans(cls, text: str, spans: Sequence[Span], unknown: Sequence[bool] = ()) -> Self:
        """Labels tokens by their spans in `text`. A token that holds part of a grapheme is labelled with all of it."""
        labels, done = list[Label](), spans[0][0] if spans else 0
        edges = [0, *(match.end() for match in regex.finditer(r"\X", text))]
        for place, (start, end) in enumerate(spans):
            piece = text[start:end]
            start += len(piece) - len(piece.lstrip()) if piece.strip() or piece == " " else 0
            if start < end and not piece.isspace():
                start, end = edges[bisect_right(edges, start) - 1], edges[bisect_left(edges, end)]
            between = text[done:start]
            gap = (
                " " if not labels else CUT if regex.search(r"[\p{L}\p{N}]", between) else regex.sub(r"\S", "", between)
            )
            shared = max(0, min(done, end) - start) if labels else 0
            labels.append(Label(text[start:end] + UNKNOWN * (bool(unknown) and unknown[place]), gap, shared=shared))
            done = max(done, end)
        return cls(labels)

    @classmethod
    def from_ids(cls, tokenizer: Tokenizer, ids: Sequence[int]) -> Self:
        """Labels tokens that a model generated, which have no spans in a given text."""
        return cls.from_spans(*tokenizer.decode_with_spans(ids), [token == tokenizer.unknown for token in ids])

    def words(self) -> tuple[Self, list[int]]:
        """Joins each word's tokens into one label. Also returns, for every token, the index of its word."""
        words: list[Label] = []
        owners = []
        for label, is_inside in zip(self.items, _start_inside_words(self.items), strict=True):
            if words and _continues(words[-1], label, is_inside):
                text = words[-1].text + label.text[label.shared :]
                words[-1] = words[-1]._replace(text=text, gap=words[-1].gap or label.gap)
            else:
                words.append(label)
            owners.append(len(words) - 1)
        return type(self)(words), owners


def _start_inside_words(labels: Sequence[Label]) -> list[bool]:
    """Tells for each token whether it starts in the middle of a word."""
    text, starts = "", []
    for label in labels:
        text += label.gap
        starts.append(len(text))
        # An unknown token counts as its text, or as a letter if a model wrote it and it has none.
        own = label.text.removesuffix(UNKNOWN) or label.text
        text += " " if label.is_control else own[label.shared :]
    inside = {place for word in _WORD.finditer(text) for place in range(word.start() + 1, word.end())}
    return [start in inside for start in starts]


def _continues(word: Label, label: Label, starts_inside_word: bool) -> bool:
    if word.is_control or label.is_control:
        return False
    if not word.text:  # The word so far is a lone space, or SentencePiece's mark of a word's start.
        return True
    return not label.gap and (bool(label.shared) or starts_inside_word)


class Wording(NamedTuple):
    """Holds the words that the views use for a task's answer."""

    prediction: str = "Prediction"
    explained: str = "the prediction"
    shades_input: bool = False
    """If true, the first picture is the input shaded by attributions, rather than a heatmap."""


@dataclass(frozen=True)
class Subject:
    inputs: tuple[Tensor, ...]
    """The network's arguments, as a batch of one."""
    axes: dict[str, tuple[Labels, Labels]]
    """Maps each kind of attention to the labels of its queries and of its keys."""
    predict: Callable[[], str] = field(repr=False)
    readout: Tensor | None = None
    """The share of the prediction that is read from each token, as (tokens,). It is None if there is no one answer."""
    pixels: np.ndarray | None = None
    grid: tuple[int, int] | None = None
    wording: Wording = Wording()
    explained: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    """Reduces the network's output to the one number whose gradient shows what is relevant."""
    without: Callable[[list[Tensor]], Tensor] | None = field(default=None, repr=False)
    """Gives the deletion test a row of class probabilities for each mask, which is True at the tokens to remove."""
    cut: str = ""
    """A sentence that says which part of the input the model reads, if that is not all."""

    def inputs_on(self, device: torch.device) -> list[Tensor]:
        return [tensor.to(device) for tensor in self.inputs]


def encode_spans(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    ids, spans = tokenizer.encode_with_spans(text)
    require(ids and text.strip(), "The text is empty, so there is no attention to look at.")
    return ids, spans


def one_hot(place: int, size: int) -> Tensor:
    return (torch.arange(size) == place % size).float()


def leading_logit(logits: Tensor) -> Tensor:
    """Returns the last row's largest logit minus its mean, since under a softmax only differences count."""
    last = logits.flatten(0, -2)[-1]
    return last.max() - last.mean()
