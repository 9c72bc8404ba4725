"""A published model's tokenizer."""

import tokenizers
from tokenizers import implementations, models, normalizers, pre_tokenizers

from triptych.errors import InputError, require
from triptych.preprocessing.tokenizer import MAX_VOCABULARY, TOKENIZER_FILE, Tokenizer
from triptych.pretrained.published import Published

TOKENIZER_FILES = (TOKENIZER_FILE, "vocab.txt", "vocab.json")


def read_tokenizer(model: Published, vocabulary_size: int) -> tuple[Tokenizer, dict[str, int]]:
    """The tokenizer, as long as the embedding table, and the ids of its special tokens."""
    backend, settings = _backend(model), model.read("tokenizer_config.json")
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", backend.normalizer.handle_chinese_chars),
            strip_accents=settings.get("strip_accents", backend.normalizer.strip_accents),
            lowercase=settings.get("do_lower_case", backend.normalizer.lowercase),
        )
    if isinstance(backend.model, models.Unigram):
        # Its control tokens are ordinary pieces too, so a literal "</s>" has to be broken up to stay text.
        breaker = pre_tokenizers.Split(tokenizers.Regex("<(?=/s>|pad>|extra_id_)"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), breaker])
    size = backend.get_vocab_size()
    require(vocabulary_size <= MAX_VOCABULARY, f"{model.name}: its vocab_size is past the limit of {MAX_VOCABULARY:,}.")
    require(size <= vocabulary_size, f"{model.name} has {size:,} tokens, and embeddings for {vocabulary_size:,}.")
    backend.add_special_tokens([f"<spare {number}>" for number in range(size, vocabulary_size)])
    special = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
    return Tokenizer(backend), special


def _backend(model: Published) -> tokenizers.Tokenizer:
    whole, words, pieces, merges = (model.folder / name for name in (*TOKENIZER_FILES, "merges.txt"))
    if whole.is_file():
        return tokenizers.Tokenizer.from_file(str(whole))
    if words.is_file():
        return tokenizers.Tokenizer.from_str(implementations.BertWordPieceTokenizer(str(words)).to_str())
    if pieces.is_file() and merges.is_file():
        built = implementations.ByteLevelBPETokenizer(str(pieces), str(merges))
        built.add_special_tokens(["<|endoftext|>"])
        return tokenizers.Tokenizer.from_str(built.to_str())
    raise InputError(f"{model.name} has no {TOKENIZER_FILE}: save its tokenizer there too, with save_pretrained.")
