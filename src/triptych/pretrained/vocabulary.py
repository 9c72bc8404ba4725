"""Reads a published model's tokenizer with transformers, and converts it to a form that runs without it."""

import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from triptych.data.pieces import PieceTokenizer
from triptych.data.tokenizer import MAX_VOCABULARY, SPACES_TO_CLEAN, TOKENIZER_FILE, Tokenizer
from triptych.errors import InputError, require
from triptych.nn.tokens import ControlTokens, Template
from triptych.pretrained.published import Published

SETTINGS_FILE = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"
"""This class of transformers uses tokenizer.json as it is."""
VOCABULARY_FILES = (TOKENIZER_FILE, "vocab.txt", "vocab.json", "*.model", "*.spm")
TOKENIZER_FILES = (
    *(*VOCABULARY_FILES, "merges.txt", SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
"""These and `VOCABULARY_FILES` are glob patterns."""
NO_LENGTH = 10**9
"""transformers gives a tokenizer that states no length a huge one."""
_ROLES = ("pad", "unk", "cls", "sep", "mask", "bos", "eos")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    """The tokenizer has as many tokens as the model's embedding table has rows."""
    template: Template
    length: int | None
    """The tokenizer truncates to this many tokens, if it states a limit."""
    roles: dict[str, int]
    """Maps each of pad, unk, cls, sep, mask, bos and eos that the tokenizer has to its id."""
    markers: tuple[int, ...]
    """These mean the same as `ControlTokens.markers`."""
    settings: dict[str, Any]
    """The tokenizer's settings, as transformers has resolved them."""

    def length_below(self, limit: int) -> int | None:
        return self.length if self.length and self.length < limit else None

    def control(self, pad: int, start: int, end: int, *, frame_documents: bool = False) -> ControlTokens:
        return ControlTokens(pad, start, end, frame_documents, template=self.template, markers=self.markers)


def read_vocabulary(
    model: Published, control: str = "", *, by_role: bool = True, lowercase: bool = False, has_weights: bool = True
) -> Vocabulary:
    """Reads a published model's tokenizer.

    A control token that a user's text spells out stays plain text, while any other added token is recognised there.
    Control tokens are those that match the pattern `control` and, with `by_role`, those that frame, pad or mask a text.
    Without `has_weights`, no embedding table sets the size.
    """
    with quietly():
        theirs, files = _open(model, lowercase)
        template = _template(model, theirs)
    size = model.config["vocab_size"] if has_weights else max(theirs.get_vocab().values()) + 1
    require(size <= MAX_VOCABULARY, f"{model.name}: its vocab_size is past the limit of {MAX_VOCABULARY:,}.")
    added = theirs.added_tokens_decoder
    # A class may add special tokens that the model has no embeddings for, and that no text needs.
    spare = {number for number, token in added.items() if token.special and number >= size}
    count = max(set(theirs.get_vocab().values()) - (spare - template.tokens)) + 1
    require(count <= size, f"{model.name} has {count:,} tokens, and embeddings for {size:,}.")
    roles = {role: number for role in _ROLES if (number := getattr(theirs, f"{role}_token_id")) in range(size)}
    special = {number for number, token in added.items() if token.special} - spare
    controls = {
        number for number in special if theirs.split_special_tokens or re.fullmatch(control, str(added[number]))
    }
    if by_role:
        named = (model.config.get(f"{role}_token_id") for role in ("pad", "eos"))
        controls |= {*roles.values(), *template.tokens, *(number for number in named if number in list(special))}
    tokenizer = _convert_fast(model, theirs, controls, size) if theirs.is_fast else _convert_marian(model, theirs, size)
    tokenizer.original = _zipped(files)
    length = int(theirs.model_max_length) if theirs.model_max_length < NO_LENGTH else None
    return Vocabulary(tokenizer, template, length, roles, tuple(sorted(special - controls)), theirs.init_kwargs)


def _open(model: Published, lowercase: bool) -> tuple[Any, dict[str, bytes]]:
    """Loads the tokenizer with transformers. Also returns files that would load the same one beside any model."""
    import transformers

    folders = [folder for folder in model.folders if any(any(folder.glob(name)) for name in VOCABULARY_FILES)]
    require(folders, f"{model.name} has no {TOKENIZER_FILE}: save its tokenizer there too, with save_pretrained.")
    own = Published(model.name, folders[0])
    own.require_options({"auto_map": None}, SETTINGS_FILE)
    stated = own.read(SETTINGS_FILE).get("tokenizer_class")
    try:
        config = transformers.PreTrainedConfig()
        if model.config.get("model_type"):
            config = transformers.AutoConfig.from_pretrained(model.path("config.json"), trust_remote_code=False)
        config.name_or_path = model.name  # transformers corrects the class of a few models by their names.
        theirs = transformers.AutoTokenizer.from_pretrained(own.folder, config=config, trust_remote_code=False)
    # Each class fails in its own way.
    except Exception as error:
        kind, cause = stated or model.config.get("tokenizer_class") or "tokenizer", " ".join(str(error).split())
        raise InputError(f"{model.name}: transformers cannot read its {kind}: {cause[:200]}") from error
    kind = type(theirs).__name__.replace("TokenizersBackend", GENERIC_CLASS)
    require(
        theirs.is_fast or kind == "MarianTokenizer",
        f"{model.name}: its tokenizer is a {kind}, which has steps in Python that Triptych cannot reproduce.",
    )
    files, changes = _files_in(own.folder), dict[str, Any]()
    if str(stated).removesuffix("Fast") not in (type(theirs).__name__, kind.removesuffix("Fast")):
        changes = {"tokenizer_class": kind}  # The class followed from the model's type, which an export may change.
    if lowercase and "Lowercase" not in str(normalizer := theirs.backend_tokenizer.normalizer):
        steps = [normalizers.Lowercase(), *([] if normalizer is None else [normalizer])]
        theirs.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        files = _saved(theirs)
        # A model's own class would build its normaliser anew.
        changes = {"tokenizer_class": GENERIC_CLASS, "model_input_names": theirs.model_input_names}
    if changes:
        files[SETTINGS_FILE] = json.dumps(json.loads(files.get(SETTINGS_FILE, "{}")) | changes, indent=2).encode()
    return theirs, files


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers, whose advice is meant for people who call it themselves."""
    from transformers import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _template(model: Published, theirs: Any) -> Template:
    """Finds which special tokens frame a text and a pair by encoding samples, which works for any tokenizer class."""
    special = set(theirs.added_tokens_decoder)
    word = theirs.decode([number for number in range(min(len(theirs), 1000)) if number not in special][-4:])
    texts = f"a {word}", f"{word} a {word}"
    first, second = (theirs(text, add_special_tokens=False)["input_ids"] for text in texts)
    single, pair = theirs(texts[0], return_special_tokens_mask=True), theirs(*texts)
    start = single["special_tokens_mask"].index(0)
    before, after = single["input_ids"][:start], single["input_ids"][start + len(first) :]
    has_types = model.config.get("type_vocab_size", 1) > 1
    require(
        single["input_ids"] == before + first + after and not (has_types and any(single.get("token_type_ids", ()))),
        f"{model.name}: its tokenizer's template for one text repeats it or gives it a second token type, which "
        "Triptych cannot reproduce.",
    )
    template = Template(before=tuple(before), after=tuple(after), keeps_end=theirs.truncation_side == "left")
    ids, middle = pair["input_ids"], start + len(first)
    between = ids[middle : len(ids) - len(second) - len(after)]
    types = pair.get("token_type_ids", []) if has_types else []
    switch = types.count(0) - middle if any(types) else None
    fits = ids == before + first + between + second + after and types == sorted(types) and set(types) <= {0, 1}
    if fits and 0 <= (switch or 0) <= len(between):
        return replace(template, between=tuple(between), second_segment=switch)
    return template


def _convert_fast(model: Published, theirs: Any, controls: set[int], size: int) -> Tokenizer:
    try:
        stored = json.loads(theirs.backend_tokenizer.to_str())
    except Exception as error:  # tokenizers raises plain Exceptions.
        kind = type(theirs).__name__
        raise InputError(f"{model.name}: its {kind} has steps in Python that Triptych cannot reproduce.") from error
    # `Tokenizer` reads every special token as text, and finds an ordinary added one.
    added = [token | {"special": token["id"] in controls} for token in stored["added_tokens"] if token["id"] < size]
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored | {"added_tokens": added}))
    backend.no_padding()
    backend.no_truncation()
    backend.add_special_tokens([backend.id_to_token(number) for number in controls - {own["id"] for own in added}])
    backend.add_special_tokens([f"<spare {number}>" for number in range(backend.get_vocab_size(), size)])
    tokenizer = Tokenizer(backend)
    # In some vocabularies the control tokens are ordinary pieces too, so their spelling is broken up to stay text.
    names = {number: str(backend.id_to_token(number)) for number in sorted(controls - {theirs.unk_token_id})}
    pieces = [name for number, name in names.items() if number in tokenizer.encode([name])[0]]
    if pieces:
        pattern = "|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in pieces)
        breaker = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), breaker])
    if _cleans_spaces(theirs) and backend.decoder:
        steps = (decoders.Replace(spaced, clean) for spaced, clean in SPACES_TO_CLEAN.items())
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), *steps])
    return tokenizer


def _convert_marian(model: Published, theirs: Any, size: int) -> Tokenizer:
    for option in ("separate_vocabs", "sp_model_kwargs"):
        require(
            not getattr(theirs, option), f"{model.name}: its tokenizer sets {option}, which Triptych cannot reproduce."
        )
    source, target = (Path(file).read_bytes() for file in theirs.spm_files)
    vocabulary = {piece: number for piece, number in theirs.get_vocab().items() if number < size}
    spare = {f"<spare {number}>": number for number in range(len(vocabulary), size)}
    added = [piece for piece in theirs.added_tokens_encoder if piece in vocabulary]
    return PieceTokenizer(source, target, vocabulary | spare, added, cleans_spaces=_cleans_spaces(theirs))


def _cleans_spaces(theirs: Any) -> bool:
    """Tells whether decoding drops the space before punctuation. transformers never does so for BPE."""
    is_bpe = theirs.is_fast and isinstance(theirs.backend_tokenizer.model, tokenizers.models.BPE)
    return bool(theirs.clean_up_tokenization_spaces) and not is_bpe


def _files_in(folder: Path) -> dict[str, bytes]:
    files = {file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)}
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(files)}


def _saved(theirs: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return _files_in(Path(folder))


def spelled_out(files: dict[str, bytes]) -> dict[str, bytes]:
    """Writes the tokenizer class's defaults into its files, since transformers ignores that class for some models."""
    import transformers

    with tempfile.TemporaryDirectory() as folder, quietly():
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return files | _saved(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))


def _zipped(files: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            # A bare ZipInfo has a fixed date, so the same files give the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return packed.getvalue()


def original_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Returns the files of the published tokenizer that this one stems from, if there is one."""
    if not tokenizer.original:
        return {}
    with zipfile.ZipFile(io.BytesIO(tokenizer.original)) as archive:
        # They are written into an export, so no name may lead out of it.
        names = [name for name in archive.namelist() if re.fullmatch(r"(additional_chat_templates/)?\w[^/\\:]*", name)]
        return {name: archive.read(name) for name in names}
