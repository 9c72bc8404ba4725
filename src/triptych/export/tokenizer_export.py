"""Writes the tokenizer of an export for transformers: the original files, or new ones for a tokenizer of our own."""

import json
from typing import Any

import tokenizers
from tokenizers import normalizers, processors

from triptych.data.pieces import PieceTokenizer
from triptych.data.tokenizer import TOKENIZER_FILE
from triptych.pretrained.published import Draft
from triptych.pretrained.vocabulary import GENERIC_CLASS, NO_LENGTH, SETTINGS_FILE, original_files, spelled_out

_UNSTRIPPED = (
    "Triptych strips a text, and turns CRLF into a line feed and a no-break space into a space. This tokenizer does "
    "not, so do that first."
)


def write_tokenizer(
    draft: Draft, *, start: bool, end: bool, length: int | None = None, strip: bool = False, **settings: Any
) -> None:
    """Adds the tokenizer's files to the draft.

    `length` is where the model truncates its input, if it does. `strip` says that the model cleans white space as it
    does for a document. The other arguments apply to a tokenizer without original files: it puts the `start` and `end`
    tokens around each text, and has these `settings`.
    """
    if files := original_files(draft.tokenizer):
        _write_original(draft, files if draft.keeps_family else spelled_out(files), length, strip)
    elif isinstance(draft.tokenizer, PieceTokenizer):
        own = draft.tokenizer
        draft.files |= {"source.spm": own.source, "target.spm": own.target, "vocab.json": own.vocabulary}
        fixed = {"tokenizer_class": "MarianTokenizer", "model_max_length": length, "split_special_tokens": True}
        draft.files[SETTINGS_FILE] = fixed | settings
    else:
        _write_own(draft, start, end, strip, {"model_max_length": length or draft.description.max_length} | settings)


def pad_on_the_left(draft: Draft) -> None:
    """Makes the written tokenizer pad a batch as `generate` needs it. Many published ones have no token for that."""
    written = draft.files[SETTINGS_FILE]
    settings = json.loads(written) if isinstance(written, bytes) else written
    pad = settings.get("pad_token") or draft.tokenizer.name(draft.description.control.pad)
    draft.files[SETTINGS_FILE] = settings | {"padding_side": "left", "pad_token": pad}


def _write_original(draft: Draft, files: dict[str, bytes], length: int | None, strip: bool) -> None:
    """Copies the original tokenizer's files, and changes only their maximum length to the model's present one."""
    draft.files |= files
    settings = json.loads(files[SETTINGS_FILE])
    stated = settings.get("model_max_length") or NO_LENGTH
    if length is None and draft.description.max_length < stated < NO_LENGTH:
        length = draft.description.max_length
    if length not in (None, stated):
        draft.files[SETTINGS_FILE] = settings | {"model_max_length": length}
    spaced, stripped = draft.tokenizer.encode([" a\r\na\xa0a\n", "a\na a"])
    if strip and spaced != stripped:
        draft.caveats.append(_UNSTRIPPED)


def _write_own(draft: Draft, start: bool, end: bool, strip: bool, settings: dict[str, Any]) -> None:
    backend, control = tokenizers.Tokenizer.from_str(draft.tokenizer.to_json()), draft.description.control
    names = {role: backend.id_to_token(getattr(control, role)) for role in ("pad", "start", "end")}
    # A normaliser runs on each piece between added tokens and on those tokens, so it would strip ones of white space.
    if strip and not all(token.special for token in backend.get_added_tokens_decoder().values()):
        draft.caveats.append(_UNSTRIPPED)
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
    draft.files[SETTINGS_FILE] = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": all(name in special for name in roles.values()),
        "clean_up_tokenization_spaces": False,
        **roles,
        **settings,
    }
