"""Loads a stored tokenizer, whether it is a Hugging Face one or Marian's pair of SentencePiece models."""

import json
import re
from pathlib import Path

import tokenizers

from triptych.data.tokenizer import ORIGINAL_FILE, TOKENIZER_FILE, Tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    original = (folder / ORIGINAL_FILE).read_bytes() if (folder / ORIGINAL_FILE).is_file() else None
    return tokenizer_from_json((folder / TOKENIZER_FILE).read_text(encoding="utf-8"), original)


def tokenizer_from_json(text: str, original: bytes | None = None) -> Tokenizer:
    tokenizer: Tokenizer
    if re.match(r'\s*{\s*"sentencepiece"', text):
        from triptych.data.pieces import PieceTokenizer  # Only Marian needs sentencepiece.

        tokenizer = PieceTokenizer.from_stored(json.loads(text))
    else:
        tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(text))
    tokenizer.original = original
    return tokenizer
