"""Finds and reads a published tokenizer without its model, for a run from scratch."""

import json
import shutil
import tempfile
from pathlib import Path

import tokenizers

from triptych.data.tokenizer import TOKENIZER_FILE
from triptych.errors import InputError, require
from triptych.pretrained.hub import fetch_tokenizer
from triptych.pretrained.published import Published
from triptych.pretrained.vocabulary import GENERIC_CLASS, SETTINGS_FILE, TOKENIZER_FILES, Vocabulary, read_vocabulary

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def locate_tokenizer(name: str) -> Path:
    """Returns the file or folder of this name, or else the cached folder of this Hub id."""
    path = Path(name).expanduser()
    require(path.exists() or not (path.is_absolute() or path.suffix == ".json"), f"The tokenizer {name} is not there.")
    return path if path.exists() else fetch_tokenizer(name)


def tokenizer_files(place: Path) -> list[Path]:
    return [place] if place.is_file() else sorted({file for own in TOKENIZER_FILES for file in place.glob(own)})


def read_tokenizer(name: str, place: Path, control: str) -> Vocabulary:
    """`control` is as in `read_vocabulary`. A lone file names no roles, so its end token is known by name."""
    if place.is_dir():
        return read_vocabulary(Published(name, place), control, has_weights=False)
    try:
        backend = tokenizers.Tokenizer.from_file(str(place))
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise InputError(f"{name} is no {TOKENIZER_FILE}. For another kind, give the folder that holds it.") from error
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    roles = {"eos_token": next((own for own in _END_TOKENS if own in added), _END_TOKENS[0])}
    backend.no_padding()
    if (sample := backend.encode("a")).special_tokens_mask[:1] == [1]:
        roles["bos_token"] = sample.tokens[0]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(place, Path(folder, TOKENIZER_FILE))
        Path(folder, SETTINGS_FILE).write_text(json.dumps({"tokenizer_class": GENERIC_CLASS, **roles}))
        return read_vocabulary(Published(name, Path(folder)), control, has_weights=False)
