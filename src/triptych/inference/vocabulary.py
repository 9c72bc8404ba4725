"""A published model's tokenizer, read and written."""

import json
import re
from typing import Any

import tokenizers
from tokenizers import implementations, models, normalizers, pre_tokenizers, processors

from triptych.data.tokenizer import MAX_VOCABULARY, TOKENIZER_FILE, Tokenizer
from triptych.errors import InputError, require
from triptych.inference.published import Draft, Published

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_WORDPIECE = "Bert|DistilBert|Electra|MobileBert"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

TOKENIZER_FILES = (TOKENIZER_FILE, "vocab.txt", "vocab.json")
PIECE_FILES = ("source.spm", "target.spm")
_OTHERS = "GPT2|T5|MT5|Albert|Camembert|MPNet|Roberta|XLMRoberta|Llama|Qwen2|PreTrained|TokenizersBackend"
_CLASSES = {TOKENIZER_FILE: f"{_WORDPIECE}|{_OTHERS}", "vocab.txt": _WORDPIECE, "vocab.json": "GPT2|Roberta"}
"""The tokenizer classes of transformers that each file describes in full. Others have steps of their own in Python."""


def read_tokenizer(model: Published, control: str, *, by_role: bool = True) -> tuple[Tokenizer, dict[str, int]]:
    """The tokenizer, as long as the embedding table, and the ids of its special tokens.

    `control` is a pattern of the family's control tokens, whose spelling in a user's text stays text. `by_role`
    adds the model's own tokens for padding, the end and unknown characters to those.
    """
    settings, vocabulary_size = model.read(SETTINGS_FILES[0]), model.config["vocab_size"]
    if "added_tokens_decoder" not in settings:
        settings |= model.read(SETTINGS_FILES[1])
    backend = _with_added_tokens(model, _backend(model, settings), settings, control, by_role)
    _follow_llama_class(backend, settings)
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        backend.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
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
        others = "".join(f"|{name}>" for name in ("s", "mask") if backend.token_to_id(f"<{name}>") is not None)
        breaker = pre_tokenizers.Split(tokenizers.Regex(f"<(?=/s>|pad>|extra_id_{others})"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), breaker])
    size = backend.get_vocab_size()
    require(vocabulary_size <= MAX_VOCABULARY, f"{model.name}: its vocab_size is past the limit of {MAX_VOCABULARY:,}.")
    require(size <= vocabulary_size, f"{model.name} has {size:,} tokens, and embeddings for {vocabulary_size:,}.")
    backend.add_special_tokens([f"<spare {number}>" for number in range(size, vocabulary_size)])
    special = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
    return Tokenizer(backend), special


def start_token(model: Published, tokenizer: Tokenizer) -> int | None:
    """The one that transformers puts before every text, if any."""
    # It follows tokenizer.json, whatever add_bos_token says.
    ids = tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode("").ids
    require(len(ids) < 2, f"{model.name}: its tokenizer adds more to a text than a start token.")
    return ids[0] if ids else None


def write_tokenizer(draft: Draft, *, start: bool, end: bool, strip: bool = False, **settings: Any) -> None:
    """As one that puts the `start` and `end` tokens around each text, and reads their spelling as text.

    With `strip`, it treats white space as the reading of a document does.
    """
    backend, control = tokenizers.Tokenizer.from_str(draft.tokenizer.to_json()), draft.description.control
    names = {role: backend.id_to_token(getattr(control, role)) for role in ("pad", "start", "end")}
    # A normaliser sees each piece between added tokens, and those tokens too, of which some are white space.
    if strip and not all(token.special for token in backend.get_added_tokens_decoder().values()):
        draft.caveats.append(
            "Triptych strips a text, and turns CRLF into a line feed and a no-break space into a space. This "
            "tokenizer cannot, so do that first."
        )
    elif strip:
        steps = [normalizers.Strip(), normalizers.Replace("\r\n", "\n"), normalizers.Replace("\xa0", " ")]
        backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    frame = {"start": [control.start] * start, "end": [control.end]}
    backend.post_processor = processors.TemplateProcessing(
        single=["start"] * start + ["$A"] + ["end"] * end,
        pair=["start"] * start + ["$A", "end", *["end:1"] * (control.separators - 1), "$B:1"] + ["end:1"] * end,
        special_tokens=[{"id": role, "ids": ids, "tokens": [names[role]]} for role, ids in frame.items() if ids],
    )
    # A chat model's end token must still be found in a prompt, so such a model splits none.
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    roles = {"pad_token": names["pad"], "bos_token": names["start"], "eos_token": names["end"]}
    draft.files[TOKENIZER_FILE] = backend.to_str().encode()
    draft.files[SETTINGS_FILES[0]] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": draft.description.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": all(name in special for name in roles.values()),
        "clean_up_tokenization_spaces": False,
        **roles,
        **settings,
    }


def _follow_llama_class(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """For a vocabulary from SentencePiece, transformers marks the words its own way, whatever the file says."""
    if str(settings.get("tokenizer_class")).startswith("Llama") and getattr(backend.model, "byte_fallback", False):
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _with_added_tokens(
    model: Published, backend: tokenizers.Tokenizer, settings: dict[str, Any], control: str, by_role: bool
) -> tokenizers.Tokenizer:
    """Adds the tokens that only the settings list. All but the control tokens are then found in a text."""
    named = {key: _content(value) for key, value in settings.items() if key.endswith("_token") and _content(value)}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = [*named.values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
    listed = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()} or {
        number: {"content": text, "special": text in special, "normalized": text not in special}
        for text, number in model.read(SETTINGS_FILES[2]).items()
    }
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, token in sorted(listed.items()):
        if (text := token["content"]) not in known:
            backend.add_tokens([tokenizers.AddedToken(text, **{k: token[k] for k in _TOKEN_FLAGS if k in token})])
            known.add(text)
        require(
            backend.token_to_id(text) == number,
            f"{model.name}: its added token {text!r} has the id {number}, which does not fit its vocabulary.",
        )
    ids = [model.config.get(f"{role}_token_id") for role in ("pad", "eos")]
    roles = [named.get(f"{role}_token") for role in ("pad", "eos", "unk")]

    def is_control(text: str) -> bool:
        number = backend.token_to_id(text)
        has_role = text in roles or (number is not None and number in ids)
        return bool(re.fullmatch(control, text)) or (by_role and has_role)

    backend.add_special_tokens([text for text in special if text not in known and not is_control(text)])
    if settings.get("split_special_tokens"):
        return backend
    # `Tokenizer` reads every special token as text. An ordinary added token is found, also in a saved run.
    stored = json.loads(backend.to_str())
    for token in stored["added_tokens"]:
        token["special"] &= is_control(token["content"])
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def _content(token: object) -> str:
    return token.get("content", "") if isinstance(token, dict) else token if isinstance(token, str) else ""


def _backend(model: Published, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    model.require_options({"auto_map": None}, SETTINGS_FILES[0])
    file = next((name for name in TOKENIZER_FILES if (model.folder / name).is_file()), None)
    if file and (kind := settings.get("tokenizer_class") or model.config.get("tokenizer_class")):
        require(
            re.fullmatch(f"({_CLASSES[file]})(Tokenizer(Fast)?)?", kind),
            f"{model.name}: its tokenizer_class is {kind}, which Triptych cannot reproduce from {file}.",
        )
    unified, words, pieces, merges = (model.folder / name for name in (*TOKENIZER_FILES, "merges.txt"))
    if unified.is_file():
        return tokenizers.Tokenizer.from_file(str(unified))
    if words.is_file():
        return tokenizers.Tokenizer.from_str(implementations.BertWordPieceTokenizer(str(words)).to_str())
    if pieces.is_file() and merges.is_file():
        built = implementations.ByteLevelBPETokenizer(str(pieces), str(merges))
        names = ("<|endoftext|>", "<s>", "<pad>", "</s>", "<unk>", "<mask>")
        built.add_special_tokens([name for name in names if built.token_to_id(name) is not None] or [names[0]])
        return tokenizers.Tokenizer.from_str(built.to_str())
    raise InputError(f"{model.name} has no {TOKENIZER_FILE}: save its tokenizer there too, with save_pretrained.")
