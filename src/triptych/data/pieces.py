"""Marian's tokenizer: a SentencePiece model for each language, and one table of ids for the pieces of both."""

import base64
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sentencepiece import SentencePieceProcessor

from triptych.data.tokenizer import SPACES_TO_CLEAN, Tokenizer
from triptych.nn.tokens import Tokens

_CONTROL = ("</s>", "<pad>", "<unk>")
_LANGUAGE = re.compile(r"(>>.*?<<)?", re.DOTALL)
"""A model that writes several languages is told which by a first token, such as >>fra<<."""
_SPARE_TOKENS = 256
"""Cutting a text changes no token that is more than this many tokens away from the cut."""


class PieceTokenizer(Tokenizer):
    def __init__(
        self,
        source: bytes,
        target: bytes,
        vocabulary: dict[str, int],
        added: Sequence[str] = (),
        *,
        cleans_spaces: bool = False,
    ) -> None:
        """The `added` tokens are found in a text before the rest is split into pieces."""
        self.source, self.target, self.vocabulary = source, target, vocabulary
        self._added, self._cleans_spaces = [token for token in added if token not in _CONTROL], cleans_spaces
        self._splitter = SentencePieceProcessor(model_proto=source)
        self._pieces = {number: piece for piece, number in vocabulary.items() if piece not in _CONTROL}
        self._finder = re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True)))})")

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "PieceTokenizer":
        source, target = map(base64.b64decode, stored["sentencepiece"])
        return cls(source, target, stored["model"]["vocab"], **stored.get("options", {}))

    def to_json(self) -> str:
        models = [base64.b64encode(model).decode() for model in (self.source, self.target)]
        options = {"added": self._added, "cleans_spaces": self._cleans_spaces}
        return json.dumps({"sentencepiece": models, "model": {"vocab": self.vocabulary}, "options": options})

    @cached_property
    def for_targets(self) -> "PieceTokenizer":
        return PieceTokenizer(self.target, self.target, self.vocabulary, self._added, cleans_spaces=self._cleans_spaces)

    @cached_property
    def language_codes(self) -> list[str]:
        return [piece for piece in self.vocabulary if piece and _LANGUAGE.fullmatch(piece)]

    @cached_property
    def unknown(self) -> int:
        return self.vocabulary["<unk>"]

    def name(self, token: int) -> str:
        return next((piece for piece, number in self.vocabulary.items() if number == token), "").replace("▁", " ")

    def find(self, piece: str) -> int | None:
        return self.vocabulary.get(piece) if piece in (*_CONTROL, "▁") else None

    def __len__(self) -> int:
        return len(self.vocabulary)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode_with_spans(text)[0] for text in texts]

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        pieces, spans, place = list[str](), list[tuple[int, int]](), 0
        for number, part in enumerate(self._finder.split(text) if self._added else [text]):
            whole = part if number % 2 else _LANGUAGE.match(part)[0]  # type: ignore[index]
            if whole:
                pieces.append(whole)
                spans.append((place, place + len(whole)))
            found, offset = self._splitter.encode(part[len(whole) :], return_type="offset_mapping"), place + len(whole)
            pieces += found["pieces"]
            spans += [(start + offset, end + offset) for start, end in found["offsets"]]
            place += len(part)
        return [
            self.unknown if piece in _CONTROL else self.vocabulary.get(piece, self.unknown) for piece in pieces
        ], spans

    def _is_unaffected_by_cut(self, part: str, count: int, direction: int) -> bool:
        return not count or len(self.encode([part])[0]) > count + _SPARE_TOKENS

    def decode(self, sequences: Sequence[Tokens]) -> list[str]:
        texts = ("".join(self._pieces.get(int(token), "") for token in ids) for ids in sequences)
        return [self._cleaned(text.replace("▁", " ").strip()) for text in texts]

    def _cleaned(self, text: str) -> str:
        if self._cleans_spaces:
            for spaced, clean in SPACES_TO_CLEAN.items():
                text = text.replace(spaced, clean)
        return text
