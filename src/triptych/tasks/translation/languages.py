"""Names of languages in files and columns, and where their sentences end."""

import re
from collections.abc import Iterator, Sequence

from triptych.data.files.table import plain
from triptych.errors import InputError, listing, require

_SENTENCE_END = re.compile(
    r"""(?P<aside>(?<!\S)["“„«(][^"“”»)]{1,80}[^"“”»).!?…]["“”»)])"""  # A short quotation stays in its sentence.
    r"""|[.!?…।؟]["'”“\u2019»)]{0,3}(?= ["'“„\u2018«(¿¡]?(?P<next>\w))|[。\uff01\uff1f][」』”\uff09]?(?=\s?[\w「“])"""
)
_ABBREVIATION = re.compile(
    r"[^\W\d]|([^\W\d]{1,2}\.)+[^\W\d]|Mrs?|Ms|Dr|Prof|St|Mt|Ft|[JS]r|Sra|Mme|Mlle|Hr|Fr|Gen|Gov|Sen|Rev|Capt|Lt|Col|Sgt"
    r"|Inc|Ltd|Co|Corp|Ave|Dept|vs|cf|ca|bzw|vgl|ggf|inkl|evtl|sog|Mio|Mrd|mrs?|dr"
)
_BEFORE_A_NUMBER = re.compile(r"[A-Z][a-z]{1,3}|no|pp|vol|fig|approx")

_LANGUAGES = """
    ar ara arabic, bg bul bulgarian, bn ben bengali, ca cat catalan, cs ces czech, da dan danish, de deu ger german
    deutsch, el ell greek, en eng english englisch, es spa spanish español, et est estonian, fa fas persian,
    fi fin finnish, fr fra french français, he heb hebrew, hi hin hindi, hr hrv croatian, hu hun hungarian,
    id ind indonesian, is isl icelandic, it ita italian italiano, ja jp jpn japanese 日本語, ko kor korean,
    lt lit lithuanian, lv lav latvian, nl nld dutch, no nor nb norwegian, pl pol polish, pt por portuguese,
    ro ron romanian, ru rus russian, sk slk slovak, sl slv slovenian, sr srp serbian, sv swe swedish, sw swa swahili,
    ta tam tamil, th tha thai, tr tur turkish, uk ukr ukrainian, ur urd urdu, vi vie vietnamese,
    zh zho cmn chinese 中文, source src sourcetext sourcesentence input original, target tgt trg targettext
    targetsentence output translation reference
"""


def sentences(line: str, language: str | None = None) -> Iterator[str]:
    """Splits a line into sentences. A full stop that may belong to a word, as in "Dr.", ends none."""
    start, is_lower = 0, line.islower()
    for end in _SENTENCE_END.finditer(line):
        following = end["next"] or ""
        if end["aside"] or (following.islower() and not is_lower):
            continue
        if end[0] == ".":
            before = line[max(start, end.start() - 20) : end.start()]
            word = before.rpartition(" ")[2].lstrip("\"'“„(")
            # Many languages write "3." for "third", and any may number a list so.
            is_ordinal = word.isdigit() and len(word) < 3 and (word == before.strip() or language not in ("en", None))
            is_short = _ABBREVIATION.fullmatch(word) or (following.isdigit() and _BEFORE_A_NUMBER.fullmatch(word))
            if is_ordinal or is_short:
                continue
        yield line[start : end.end()].strip()
        start = end.end()
    if rest := line[start:].strip():
        yield rest


def with_prefix(prefix: str, sentence: str) -> str:
    """Joins a prefix and a sentence with exactly one space. A blank sentence stays blank."""
    return f"{prefix.strip()} {sentence}".lstrip() if sentence else ""


CODES = {name: names.split()[0] for names in _LANGUAGES.split(",") for name in names.split()}


def code(name: str) -> str:
    return CODES.get(plain(name), plain(name))


def english_name(language: str) -> str | None:
    """Gives the English name for a language's code: the first name of over three letters in its entry above."""
    names = [name for name, its_code in CODES.items() if its_code == language and len(name) > 3]
    return names[0].title() if names and language not in ("source", "target") else None


def group_references(names: Sequence[str], chosen: Sequence[str | None]) -> dict[str, list[str]]:
    """Groups files or columns by side: `de`, `de1` and `de.ref2` are one side, and so are `ref0` and `ref1`.

    A numbered name that the user has chosen stands alone.
    """
    groups: dict[str, list[str]] = {}
    sides = {code(name): name for name in reversed(names)}
    wanted = {plain(name) for name in chosen if name}
    for name in names:
        numbered = re.fullmatch(r"(\D*?)(?:ref|reference|alt)?\d+|(\D+)(?:ref|alt)", plain(name))
        stem = numbered and (numbered[1] or numbered[2] or (plain(name).startswith("ref") and "reference"))
        is_reference = stem in CODES and plain(name) not in wanted
        group = groups.setdefault(sides.get(code(stem), stem) if stem and is_reference else name, [])
        group.insert(len(group) if is_reference else 0, name)
    return {side if len(group) > 1 else group[0]: group for side, group in groups.items()}


def choose_sides(
    names: Sequence[str], source: str | None, target: str | None, place: str, *, ordered: bool
) -> tuple[str, str]:
    """Chooses the source and the target among a table's columns (`ordered`) or a corpus's file suffixes."""
    how = "choose with --data.source_lang and --data.target_lang"
    sides = [_named(names, wanted, default) for wanted, default in ((source, "source"), (target, "target"))]
    for wanted, found in zip((source, target), sides, strict=True):
        require(found or not wanted, f"{place} has no side {wanted!r}, only {listing(names)}: {how}.")
    # An `id` column beside two languages is a row number, and not Indonesian.
    languages = [name for name in names if plain(name) in CODES and (plain(name) != "id" or len(names) == 2)]
    rest = [name for name in (languages if len(languages) >= 2 else names) if name not in sides]
    if len(rest) != sides.count(None) and None in sides:
        raise InputError(f"{place} has the sides {listing(names)}: {how}.")
    if sides == [None, None] and not ordered:
        require("en" in map(code, rest), f"{place} has the sides {listing(names)}, in no order: {how}.")
        rest.sort(key=lambda name: code(name) != "en")
    first, second = (side or rest.pop(0) for side in sides)
    require(first != second, f"{place}: {first!r} cannot be both the source and the target.")
    return first, second


def _named(names: Sequence[str], wanted: str | None, default: str) -> str | None:
    for candidate in filter(None, (wanted, default)):
        for same in (str, code):
            if found := [name for name in names if same(name) == same(candidate)]:
                return found[0]
    return None
