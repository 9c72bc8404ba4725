"""Marian's tokenizer: a SentencePiece model for each language, and one table of ids for the pieces of both."""

import base64
import json
import re
from collections.abc import Sequence
from functools import cached_property

from sentencepiece import SentencePieceProcessor

from triptych.data.tokenizer import Tokenizer
from triptych.nn.tokens import Tokens

_CONTROL = ("</s>", "<pad>", "<unk>")
_LANGUAGE = re.compile(r"(>>.*?<<)?", re.DOTALL)
"""A model that writes several languages is told which by a first token, such as >>fra<<."""
_SPARE_TOKENS = 256
"""Cutting a text changes no token that is further away than this."""


class PieceTokenizer(Tokenizer):
    def __init__(self, source: bytes, target: bytes, vocabulary: dict[str, int]) -> None:
        self.source, self.target, self.vocabulary = source, target, vocabulary
        self._splitter = SentencePieceProcessor(model_proto=source)
        self._pieces = {number: piece for piece, number in vocabulary.items() if piece not in _CONTROL}

    @classmethod
    def from_json(cls, text: str) -> "PieceTokenizer":
        stored = json.loads(text)
        source, target = map(base64.b64decode, stored["sentencepiece"])
        return cls(source, target, stored["model"]["vocab"])

    def to_json(self) -> str:
        models = [base64.b64encode(model).decode() for model in (self.source, self.target)]
        return json.dumps({"sentencepiece": models, "model": {"vocab": self.vocabulary}})

    @cached_property
    def for_targets(self) -> "PieceTokenizer":
        return PieceTokenizer(self.target, self.target, self.vocabulary)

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
        language = _LANGUAGE.match(text)[0]  # type: ignore[index]
        found = self._splitter.encode(text[len(language) :], return_type="offset_mapping")
        spans = [(start + len(language), end + len(language)) for start, end in found["offsets"]]
        pieces, spans = (
            ([language, *found["pieces"]], [(0, len(language)), *spans]) if language else (found["pieces"], spans)
        )
        return [
            self.unknown if piece in _CONTROL else self.vocabulary.get(piece, self.unknown) for piece in pieces
        ], spans

    def _settles(self, part: str, count: int, direction: int) -> bool:
        return not count or len(self.encode([part])[0]) > count + _SPARE_TOKENS

    def decode(self, sequences: Sequence[Tokens]) -> list[str]:
        texts = ("".join(self._pieces.get(int(token), "") for token in ids) for ids in sequences)
        return [text.replace("▁", " ").strip() for text in texts]
