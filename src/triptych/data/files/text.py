"""Decodes a file's bytes into lines, and joins a row's cells into a text."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import charset_normalizer

from triptych.data.files.archives import open_binary
from triptych.data.files.kinds import refuse_unsupported
from triptych.data.files.reading import Reading
from triptych.errors import InputError, require

MAX_CHARACTERS = 10_000_000
"""No line, cell or document may be longer than this."""
# The lowest rank that fits wins. Left to choose, the detector takes some UTF-8 for Windows-1252, and that for Thai.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
_GIBBERISH, _DOUBTFUL = 3, 0.8
"""These are thresholds of the detector's chaos score. Russian or Chinese read as Windows-1252 gets 1 or more."""
_BLOCK = 1 << 16

_HAN = re.compile("[\u3400-\u9fff]")
_KANA = re.compile("[\u3040-\u30ff]")
_THAI_LAO_TIBETAN_BURMESE_KHMER = re.compile("[\u0e00-\u109f\u1780-\u17ff]")

Warn = Callable[[str], None]


class Unended(str):
    """A piece of an overlong line, which continues in the next piece."""


def read_lines(path: Path, reading: Reading, *, any_length: bool = False) -> Iterator[str]:
    """Yields a file's lines without their ends. U+2028 and a stray CR end no line, so parallel files stay aligned.

    With `any_length`, a line past the limit comes in parts.
    """
    refuse_unsupported([path])
    encoding = reading.encoding or _detect(path, reading)
    with open_binary(path) as file:
        yield from decode_lines(file, str(path), encoding, any_length=any_length)


def decode_lines(file: IO[bytes], name: str, encoding: str, *, any_length: bool = False) -> Iterator[str]:
    try:
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="\n")
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding: try utf-8, cp1252 or shift_jis.") from None
    number = 0
    not_text = f"is not {encoding} text: name the file's encoding with --data.encoding (--encoding in predict)."
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 2), ""), 1):
            if len(line) > MAX_CHARACTERS + 1 and not any_length:
                raise InputError(f"{name}, line {number} is past the limit of {MAX_CHARACTERS:,} characters a line.")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise InputError(f"{name}, line {number} {not_text}")
            is_part = len(line) > MAX_CHARACTERS + 1 and not line.endswith("\n")
            line = line.removeprefix("\ufeff")
            if is_part:
                yield Unended(line.replace("\r", "\n"))
            elif number == 1 and not line.endswith("\n") and line:  # Classic Mac files end every line with a CR alone.
                yield from line.removesuffix("\r").split("\r")
            elif line:
                yield line.rstrip("\r\n").replace("\r", " ")
    except UnicodeError:
        raise InputError(f"{name}, after line {number}, {not_text}") from None
    finally:
        if not file.closed:
            text.detach()


def read_document(path: Path, encoding: str | None = None, reading: Reading | None = None) -> str:
    lines, size = [], 0
    for line in read_lines(path, reading or Reading(encoding)):
        lines.append(line)
        size += len(line)
        require(size <= MAX_CHARACTERS, f"{path} is past the limit of {MAX_CHARACTERS:,} characters a document.")
    return join_fields(["\n".join(lines)])


def cell_text(value: object) -> str:
    """Returns a cell as text. Missing values are empty, a spreadsheet's 7.0 is "7", and a no-break space is a space."""
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _whole_characters(str(value).replace("\r\n", "\n").strip()).replace("\xa0", " ")


def join_fields(values: Iterable[object]) -> str:
    """Joins a row's cells into one document, with each on a line of its own."""
    return checked_text("\n".join(filter(None, map(cell_text, values))))


def checked_text(text: str) -> str:
    """Refuses an overlong text, and replaces broken characters that no tokenizer takes. White space is kept."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"A text of {len(text):,} characters is past the limit of {MAX_CHARACTERS:,}: {text[:40]!r}.")
    return _whole_characters(text)


def one_line(text: object) -> str:
    """Collapses each run of white space to one space, so that a sentence fits on one line of a file."""
    return " ".join(join_fields([text]).split())


def _whole_characters(text: str) -> str:
    # JSON can hold half of a surrogate pair, as where an emoji was cut in two. No tokenizer takes that.
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def _detect(path: Path, reading: Reading) -> str:
    # The detector is shown the first block that is not plain ASCII, so that a large file is never in memory.
    with open_binary(path) as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        if b"\0" not in sample:  # The sample must not end inside a character.
            sample += re.split(rb"[^\x80-\xbf]", file.read(3))[0]
    names = [name for name, rank in _ENCODINGS.items() if rank < 2 or b"\0" in sample]
    fits = charset_normalizer.from_bytes(sample, cp_isolation=names, threshold=_GIBBERISH, preemptive_behaviour=False)
    found = min(fits, key=lambda fit: (_ENCODINGS[fit.encoding], fit.chaos), default=None)
    if (trained := reading.settled.get("encoding")) and (found is None or found.encoding == "cp1252"):
        return trained  # A file that is not Unicode is in the encoding that was named for training.
    unknown = (
        f"{path} does not look like text in UTF-8, UTF-16 or Windows-1252: name its encoding with --data.encoding."
    )
    if found is None:
        raise InputError(unknown)
    if _ENCODINGS[found.encoding] and found.chaos >= _DOUBTFUL:
        reading.unsettled(unknown)
    if found.encoding == "cp1252":
        reading.note("text in Windows-1252")
    return found.encoding.replace("_", "-")


def fitting_bleu_tokenizer(texts: Iterable[str]) -> str:
    """Picks sacrebleu's `zh` for Chinese, `char` for Japanese and other scripts without spaces, and otherwise `13a`."""
    text = "".join(texts)
    han, others = len(_HAN.findall(text)), len(_KANA.findall(text)) + len(_THAI_LAO_TIBETAN_BURMESE_KHMER.findall(text))
    if han + others <= 0.2 * len(text):
        return "13a"
    return "char" if others > 0.1 * han else "zh"
