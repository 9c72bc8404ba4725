"""Sentence pairs in markup: translation memories (TMX), and the test sets of WMT and IWSLT."""

import html
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from triptych.data.files.archives import open_binary
from triptych.data.files.kinds import suffix_of
from triptych.data.files.table import Row, Table
from triptych.data.text import Warn, read_lines
from triptych.errors import InputError, require

SUFFIXES = (".sgm", ".sgml", ".xml")
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}
"""These hold the formatting of the original file, and no text."""
_SEGMENT = re.compile(r"<seg\b[^<>]*>((?:(?!<seg\b).)*?)</seg>", re.IGNORECASE | re.DOTALL)
_UNITS_THAT_NAME_LANGUAGES = 1000


def segments(path: Path, encoding: str | None, warn: Warn) -> Iterator[str]:
    """Of one side. WMT's SGML is not well-formed XML, so no parser would take it."""
    found = _SEGMENT.findall("\n".join(read_lines(path, encoding, warn)))
    require(found, f"{path} holds no <seg> elements, as a test set of WMT or IWSLT does.")
    return (" ".join(html.unescape(text).split()) for text in found)


def holds_pairs(path: Path) -> bool:
    """Whether a file has both sides, as TMX does and WMT's test sets do since 2021."""
    if suffix_of(path) != ".xml" or not path.is_file():
        return suffix_of(path) == ".tmx"
    with open_binary(path) as file:
        return bool(re.search(rb"<(tmx|dataset)\b", file.read(2000)))


def open_pairs(path: Path) -> Table:
    """A column for each language, with the source's first, and a numbered one for each further reference."""

    def units() -> Iterator[dict[str, str]]:
        for element in _elements(path):
            if element.tag == "doc":
                yield from _of_document(element)
            else:
                yield {own.get(_LANGUAGE) or own.get("lang", ""): _text(own.find("seg")) for own in element.iter("tuv")}

    found = list(dict.fromkeys(name for unit in itertools.islice(units(), _UNITS_THAT_NAME_LANGUAGES) for name in unit))
    require(found, f"{path} holds no sentence pairs.")
    name_of = _without_region(found)

    def rows() -> Iterator[Row]:
        for number, unit in enumerate(units(), 1):
            yield Row(f"{path}, unit {number}", {name_of(language): text for language, text in unit.items()})

    return Table(str(path), list(dict.fromkeys(map(name_of, found))), rows, kind="sentence pairs in XML")


def _without_region(found: list[str]) -> Callable[[str], str]:
    """`en-US` is `en`, unless the file has nothing but kinds of English."""
    languages = {re.split("[-_]", name)[0].lower() for name in found}
    return lambda name: (re.split("[-_]", name)[0] if len(languages) > 1 else name).lower()


def _elements(path: Path) -> Iterator[ElementTree.Element]:
    """Each unit or document, which is dropped once it has been read."""
    try:
        with open_binary(path) as file:
            above: list[ElementTree.Element] = []
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                element.tag = element.tag.rpartition("}")[2]
                if event == "start":
                    above.append(element)
                elif above.pop().tag in ("tu", "doc") and above:
                    yield element
                    above[-1].remove(element)
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML ({error}).") from error


def _text(element: ElementTree.Element | None) -> str:
    if element is None or element.tag in _NATIVE_CODE:
        return ""
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)


def _of_document(document: ElementTree.Element) -> Iterator[dict[str, str]]:
    """A test suite among the documents has no reference, and is left out."""
    sides: dict[str, dict[str | None, str]] = {}
    for side in (*document.findall("src"), *document.findall("ref")):
        language = side.get("lang", side.tag)
        name = next(name for n in itertools.count() if (name := f"{language}{n or ''}") not in sides)
        sides[name] = {segment.get("id"): _text(segment) for segment in side.iter("seg")}
    for number in next(iter(sides.values())) if len(sides) > 1 else ():
        yield {name: texts.get(number, "") for name, texts in sides.items()}
