"""Sentence pairs in markup: translation memories (TMX), and the test sets of WMT and IWSLT."""

import html
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from xml.etree import ElementTree

from triptych.data.files.archives import open_binary
from triptych.data.files.kinds import suffix_of
from triptych.data.files.reading import Reading
from triptych.data.files.table import Row, Table, plain
from triptych.data.files.text import Warn, read_lines
from triptych.errors import InputError, require

SUFFIXES = (".sgm", ".sgml", ".xml")
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}
"""These TMX elements hold the formatting of the original file, and no text."""
_SEGMENT = re.compile(r"<seg\b[^<>]*>((?:(?!<seg\b).)*?)</seg>", re.IGNORECASE | re.DOTALL)
_BREAK = re.compile(r"</?(br|p|div|li|t[dhr]|h\d)\b|\\(par|line|tab)\b", re.IGNORECASE)


def segments(path: Path, encoding: str | None, warn: Warn) -> Iterator[str]:
    """Reads the sentences of one side's file. WMT's SGML is not well-formed XML, so no parser would take it."""
    found = _SEGMENT.findall("\n".join(read_lines(path, Reading(encoding, warn=warn))))
    require(found, f"{path} holds no <seg> elements, as a test set of WMT or IWSLT does.")
    return (" ".join(html.unescape(text).split()) for text in found)


def holds_pairs(path: Path) -> bool:
    """Tells whether a file has both sides, as TMX does and WMT's test sets do since 2021."""
    if suffix_of(path) != ".xml" or not path.is_file():
        return suffix_of(path) == ".tmx"
    with open_binary(path) as file:
        return bool(re.search(rb"<(tmx|dataset)\b", file.read(2000)))


def open_pairs(path: Path, chosen: Collection[str | None] = (), is_former: bool = False) -> Table:
    """Opens a file as a table with a column for each language, the source first, and one for each further reference."""
    sources: dict[str, None] = {}

    def units() -> Iterator[dict[str, str]]:
        for element in _elements(path):
            sources[element.get("srclang", "").lower()] = None
            if element.tag == "doc":
                yield from _document_units(element)
            elif element.tag == "tu":
                yield {_tag(own): _segment(own.find("seg"), is_former) for own in element.iter("tuv")}

    found = list(dict.fromkeys(name for unit in units() for name in unit))
    require(found, f"{path} holds no sentence pairs.")
    # `en-US` is `en`, unless the file has another kind of English, or the user names the region.
    kinds = Counter(map(_language, found))
    is_merged = is_former and len(kinds) > 1
    exact = {name for name in found if kinds[_language(name)] > 1 or plain(name) in map(plain, chosen)}
    names = {name: name if name in exact and not is_merged else _language(name) for name in found}
    if not is_former and (source := next((own for own in sources if _language(own) in kinds), None)):
        found.sort(key=lambda name: (name != source, _language(name) != _language(source)))

    def rows() -> Iterator[Row]:
        for number, unit in enumerate(units(), 1):
            yield Row(f"{path}, unit {number}", {names[language]: text for language, text in unit.items()})

    return Table(str(path), list(dict.fromkeys(names[name] for name in found)), rows, kind="sentence pairs in XML")


def _tag(variant: ElementTree.Element) -> str:
    return (variant.get(_LANGUAGE) or variant.get("lang", "")).lower().replace("_", "-")


def _language(tag: str) -> str:
    return re.split("[-_]", tag)[0].lower()


def _elements(path: Path) -> Iterator[ElementTree.Element]:
    """Yields the header and each unit or document, and frees each once it has been read."""
    try:
        with open_binary(path) as file:
            above: list[ElementTree.Element] = []
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                element.tag = element.tag.rpartition("}")[2]
                if event == "start":
                    above.append(element)
                elif above.pop().tag in ("header", "tu", "doc") and above:
                    yield element
                    above[-1].remove(element)
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not well-formed XML ({error}).") from error


def _segment(element: ElementTree.Element | None, is_former: bool) -> str:
    """Gives a segment's text. Markup for a line break or a placeholder separates words, and bold type does not."""
    return re.sub(r"(?<=\S)\0+(?=\w)", "" if is_former else " ", _text(element)).replace("\0", "")


def _text(element: ElementTree.Element | None) -> str:
    if element is None:
        return ""
    if element.tag in _NATIVE_CODE:
        return "\0" if element.tag == "ph" or _BREAK.search(element.text or "") else ""
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)


def _document_units(document: ElementTree.Element) -> Iterator[dict[str, str]]:
    """Yields a WMT document's sentences by language. A test suite has no reference, and is left out."""
    sides: dict[str, dict[str | None, str]] = {}
    for side in (*document.findall("src"), *document.findall("ref")):
        language = side.get("lang", side.tag)
        name = next(name for n in itertools.count() if (name := f"{language}{n or ''}") not in sides)
        sides[name] = {segment.get("id"): _segment(segment, False) for segment in side.iter("seg")}
    if len(sides) < 2:
        return
    for number in next(iter(sides.values())):
        yield {name: texts.get(number, "") for name, texts in sides.items()}
