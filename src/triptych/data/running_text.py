"""Gives the passages of a document the tokens of its whole text, wherever they were cut. It imports no torch."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
_STRETCH, _CONTEXT = 1 << 15, 32
# A token may hold a full stop and the line break after it, but none runs from a letter into a space. In a script
# without spaces, few run into punctuation.
_WORD_ENDS = [re.compile(r"(?<=[^\W\d_]) "), re.compile(r"(?<=[^\W\d_])\W")]


class Stretch(NamedTuple):
    """A document, or as much of a long one as is encoded at once."""

    text: str
    starts_document: bool
    before: str = ""
    """Holds the end of the previous stretch, since some tokenizers mark the start of whatever they are given."""


def stretches(passages: Iterable[tuple[str, bool]]) -> Iterator[Stretch]:
    """Joins passages, each with whether it starts a document, and cuts a long document again at a word's end."""
    held = None
    for text, starts_document in passages:
        if held is None or starts_document:
            yield from [held] if held else []
            held = Stretch(text, starts_document)
        elif len(held.text) < _STRETCH:
            held = held._replace(text=held.text + text)
        else:
            cut = next((end.start() for pattern in _WORD_ENDS if (end := pattern.search(text))), 0)
            yield (held := held._replace(text=held.text + text[:cut]))
            held = Stretch(text[cut:], False, held.text[-_CONTEXT:])
    yield from [held] if held else []


def encode_stretches(encode: Callable[[list[str]], list[list[int]]], own: Sequence[Stretch]) -> Iterator[list[int]]:
    for stretch, ids in zip(own, encode([stretch.before + stretch.text for stretch in own]), strict=True):
        (lead,) = encode([stretch.before]) if stretch.before else [[]]
        # A token that spans the cut is given up, so that no character is lost or read twice.
        yield ids[len(lead) :] if ids[: len(lead)] == lead else encode([stretch.text])[0]


def chunks(items: Iterable[Item], characters: int, size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Ends a chunk once it has so many characters."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        if (size := size + size_of(item)) >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
