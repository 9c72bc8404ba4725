"""Hashes content to 64 bits, and folds the spellings of a text into one."""

import hashlib
import re
from typing import Any
from unicodedata import normalize

import numpy as np

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")


def digest(content: Any) -> int:
    """Hashes a text, bytes or numbers."""
    if not isinstance(content, bytes):
        content = content.encode(errors="replace") if isinstance(content, str) else np.asarray(content).tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def folded(text: str) -> str:
    """Removes what a tokenizer may ignore: letter case, spacing, and how a character is composed."""
    return " ".join(_plain(text).split())


def folded_lines(text: str) -> list[str]:
    """Folds each line, and leaves out the empty ones."""
    return [" ".join(words) for line in _plain(text).split("\n") if (words := line.split())]


def _plain(text: str) -> str:
    return (text if text.isascii() else _INVISIBLE.sub("", normalize("NFKC", text))).casefold()
