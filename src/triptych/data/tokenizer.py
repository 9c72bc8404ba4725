"""Wraps a Hugging Face tokenizer, which is either trained on the data or taken from a published model."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from triptych.nn.tokens import CONTROL_TOKENS, Tokens

TOKENIZER_FILE = "tokenizer.json"
ORIGINAL_FILE = "original_tokenizer.zip"
SPACES_TO_CLEAN = {f" {end}": end for end in ".?!,"} | {" ' ": "'"}
SPACES_TO_CLEAN |= {f" {end}": end for end in ("n't", "'m", "'s", "'ve", "'re")}
"""transformers makes these replacements in decoded text if a tokenizer sets clean_up_tokenization_spaces."""
MAX_VOCABULARY = 1_000_000
_MARGIN = 64
"""Cutting a text changes no token that is more than this many words away."""
# A long word is divided from its start, so the end of a text must be read from the start of a word.
_WORD_START = re.compile(r"(?<=\S)[ \t\n](?=\S)|[,.;/\uff0c\u3001\u3002](?=[^\W_])(?<=[^\W_].)")
_LONGEST_WORD = 1 << 16
"""After this many characters without a space or punctuation, a text is cut anywhere."""
SMALLEST_VOCABULARY = 256 + len(CONTROL_TOKENS)


class Tokenizer:
    """Converts text to ids and back, without control tokens. It is trained here, or comes with a pretrained model."""

    original: bytes | None = None
    """Holds a zip of the published tokenizer's own files, which an export writes out again."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        # A literal "</s>" in a user's text stays text. The file format does not keep this setting.
        backend.encode_special_tokens = True
        self._special = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}

    @classmethod
    def train(
        cls, texts: Iterable[str], vocabulary_size: int, *, lowercase: bool = False, keep_layout: bool = True
    ) -> Self:
        """Trains byte-level BPE, which covers any script without an unknown token, and is deterministic.

        Without `keep_layout`, a word has the same tokens wherever it stands: each run of white space is one space, and
        a text starts with one.
        """
        backend = tokenizers.Tokenizer(models.BPE())
        steps: list[normalizers.Normalizer] = [normalizers.NFC()]
        steps += [normalizers.Lowercase()] if lowercase else []
        steps += [] if keep_layout else [normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Prepend(" ")]
        backend.normalizer = normalizers.Sequence(steps)
        # Merging costs the square of a word's length, and a script without spaces has very long words.
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.FixedLength(length=96)]
        )
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=int(not keep_layout))])
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary_size,
            min_frequency=2,
            special_tokens=CONTROL_TOKENS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @classmethod
    def of_units(cls, characters: Iterable[str] = (), *, lowercase: bool = False) -> Self:
        """Builds a tokenizer with a token for each of the `characters`. Any other character is split into bytes."""
        tokens = [*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(characters)]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase()] if lowercase else [])
        backend.pre_tokenizer = pre_tokenizers.FixedLength(length=16)
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        backend.add_special_tokens(CONTROL_TOKENS)
        return cls(backend)

    @property
    def language_codes(self) -> list[str] | None:
        """Returns the tokens that name a target language, such as >>fra<<, or None if those are ordinary text."""
        return None

    @property
    def for_targets(self) -> "Tokenizer":
        """Returns the tokenizer for the model's outputs. Only Marian has a separate one."""
        return self

    def to_json(self) -> str:
        return self._backend.to_str()

    @cached_property
    def unknown(self) -> int | None:
        """Returns the id of the unknown token. Byte-level tokenizers have none."""
        return next((i for i in self._special if self._backend.id_to_token(i) in ("<unk>", "[UNK]")), None)

    def name(self, token: int) -> str:
        """Returns a token's text. A control token, or part of a character, gives its name in the vocabulary."""
        (text,), piece = self.decode([[token]]), self._backend.id_to_token(token) or f"<{token}>"
        if token in self._special or "\ufffd" in text:
            return piece
        # Some decoders drop the space at the start of a text.
        return f" {text}" if piece[0] in "▁Ġ" and text[:1] not in (" ", piece[0]) else text or piece

    def find(self, piece: str) -> int | None:
        """Returns the id of a control token or of SentencePiece's lone word mark, and None for any other piece."""
        token = self._backend.token_to_id(piece)
        return token if token in self._special or piece == "▁" else None

    @cached_property
    def ordinary(self) -> list[int]:
        """Returns the ids of ordinary text, without control tokens or the bytes that stand in for rare characters."""
        vocabulary = {token: i for token, i in self._backend.get_vocab().items() if i not in self._special}
        whole = [i for token, i in vocabulary.items() if not re.fullmatch("<0x..>", token)]
        return sorted(whole or (vocabulary[f"<0x{byte:02X}>"] for byte in range(32, 127)))

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def shorten(self, text: str, head: int = 0, tail: int = 0) -> str:
        """Drops the middle of a long text, which would cost time and memory to encode.

        What is left has the same first `head` and last `tail` tokens, and more tokens than those.
        """
        size = 8 * (max(head, tail) + _MARGIN)
        while 4 * size < len(text):
            cut = _WORD_START.search(text, len(text) - size)
            rest = text[cut.start() :] if cut else text[-size:] if size > _LONGEST_WORD else ""
            start, end = text[:size] if head else "", rest if tail else ""
            if self._is_unaffected_by_cut(start, head, 1) and self._is_unaffected_by_cut(end, tail, -1):
                return start + end
            size *= 4
        return text

    def _is_unaffected_by_cut(self, part: str, count: int, direction: int) -> bool:
        """Tells whether the `count` tokens at the part's uncut end lie too far from the cut to be changed by it."""
        words = self._backend.encode(part, add_special_tokens=False).word_ids[::direction]
        return not count or len(set(words[count:])) > _MARGIN

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids, and where in the text each one starts and ends."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        # The backend gives SentencePiece's lone word mark the span of the next letter, so its span is emptied here.
        pairs = zip(encoding.tokens, encoding.offsets, strict=True)
        return encoding.ids, [(start, start if token == "▁" else end) for token, (start, end) in pairs]

    def decode_with_spans(self, ids: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text, and each token's span in it. Tokens that share a character all span the whole of it."""
        text, spans = "", list[tuple[int, int]]()
        for count in range(1, len(ids) + 1):
            (so_far,) = self.decode([ids[:count]])
            if not so_far.endswith("\ufffd") or count == len(ids):
                spans += [(len(text), len(so_far))] * (count - len(spans))
                text = so_far
        return text, spans

    def decode(self, sequences: Sequence[Tokens]) -> list[str]:
        # The decoder's Strip step cannot take an empty text.
        lists = (list(map(int, ids)) for ids in sequences)
        return ["" if self._special.issuperset(ids) else self._backend.decode(ids) for ids in lists]
