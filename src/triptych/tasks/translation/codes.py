"""A code such as >>fra<<, which tells a translator of several languages which one to write."""

import re

from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, listing
from triptych.tasks.translation.languages import with_prefix

_CODE = re.compile(r"(>>[^<>\s]+<<)?\s*(.*)", re.DOTALL)


def split_code(text: str) -> tuple[str, str]:
    """Returns the code that a text starts with, if any, and the rest."""
    code, rest = _CODE.fullmatch(text).groups()  # type: ignore[union-attr]
    return (code, rest) if code else ("", text)


def source_text(prefix: str, line: str) -> str:
    """Puts the prefix before a line. If both have a language code, the line's replaces the prefix's."""
    (code, text), (usual, rest) = split_code(line), split_code(prefix.strip())
    return with_prefix(f"{code} {rest}", text) if code and usual else with_prefix(prefix, line)


def require_known_code(tokenizer: Tokenizer, source: str, place: str) -> None:
    """Refuses a code that the model lacks. It would read an unknown token, and write a language of its own choice."""
    code, known = split_code(source)[0], tokenizer.language_codes
    if code and known is not None and code not in known:
        alike = sorted(known, key=lambda own: not own.startswith(code[:4]))
        way = f"choose among {listing(alike)}" if known else "it writes one language, so leave the code out"
        raise InputError(f"{place} has the language code {code}, which this model lacks: {way}.")
