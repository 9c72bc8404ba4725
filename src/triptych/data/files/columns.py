"""Chooses a table's columns by their names. Each role lists its usual names in tiers, the most telling first."""

import re
from collections.abc import Iterable, Sequence

from triptych.data.files.profiles import as_typed, is_unnamed, likely_texts, profiles, shown
from triptych.data.files.table import HeaderHint, Table, match_column, plain
from triptych.data.files.text import Warn
from triptych.errors import InputError, listing, require

TEXT = [
    ["text", "texts"],
    ["body", "content", "contents", "document", "review", "reviewtext", "sentence", "message", "tweet", "article"],
    ["description", "comment", "commenttext", "question", "abstract", "feedback"],
]
LABEL = [
    ["label", "labels"],
    ["class", "classes", "category", "categories", "target", "sentiment", "topic", "intent", "tag", "tags"],
    ["goldlabel", "emotion"],
]
IMAGE = [
    ["image", "img"],
    ["path", "filepath", "imagepath", "file", "filename", "imagename", "photo", "picture"],
    ["pixels"],
]
_PARTS_OF_A_TEXT = re.compile("subject|title|headline|answers?|response|reply|output|completion|solution")
"""Columns with these names belong to the text beside them, however short they are."""
PAIRS = [
    *[("premise", "hypothesis"), ("query", "passage"), ("question", "passage"), ("question", "sentence")],
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("sentence", "question", "text") for a, b in ("12", "ab")),
]

Choice = str | int | list[str | int] | None
"""A user chooses columns by name or number: one, a list, or several with commas between them."""


def header_hint(*obvious: Sequence[Sequence[str]], chosen: Iterable[str | None] = ()) -> HeaderHint:
    names = [name for tiers in obvious for tier in tiers for name in tier]
    return HeaderHint(frozenset([*names, "id", *(plain(name) for name in chosen if name and not name.isdecimal())]))


def obvious_columns(table: Table, obvious: Sequence[Sequence[str]]) -> list[str]:
    # A repeated name is numbered, "text (2)", and is as obvious as the first.
    tiers = ([column for column in table.columns if plain(column.split(" (")[0]) in tier] for tier in obvious)
    return next(filter(None, tiers), [])


def obvious_pair(table: Table) -> list[str]:
    """Finds the two text columns of an entailment, paraphrase or relevance table."""
    names = {plain(column): column for column in table.columns}
    found = ([names[name] for name in pair] for pair in PAIRS if names.keys() >= set(pair))
    return [] if "text" in names else next(found, [])


def choose_column(table: Table, chosen: str | int | None, obvious: Sequence[Sequence[str]], option: str) -> str:
    """Returns the column that the user chose or, without a choice, the only obvious one."""
    if chosen is not None:
        return match_column(str(chosen), table.columns, table.name, option)
    found = obvious_columns(table, obvious)
    role = obvious[0][0]
    if not found:
        raise unclear(table, role, option)
    require(len(found) == 1, f"In {table.name}, {listing(found)} could each be the {role}: choose with {option}.")
    return found[0]


def unclear(table: Table, role: str, option: str, likely: Sequence[str] = ()) -> InputError:
    """Builds the error for a table in which no column is obvious. It suggests those that are `likely`."""
    if table.has_header and not any(map(is_unnamed, table.columns)):
        found = f"{table.name} has no column {role!r}. Its columns are {listing(table.columns)}"
    else:
        found = f"{table.name} does not name its {role}. Its columns are {shown(table, table.columns)}"
    flags = " or ".join(f"{option} {as_typed(table, [name])}" for name in likely[:4])
    return InputError(f"{found}: choose {f'with {flags}' if flags else f'one with {option}, by its name or number'}.")


def chosen_columns(table: Table, chosen: Choice, option: str) -> list[str]:
    if not isinstance(chosen, list):
        chosen = [chosen] if chosen in table.columns else [*str(chosen).split(",")]
    return [match_column(str(name).strip(), table.columns, table.name, option) for name in chosen]


def choose_text_columns(
    table: Table,
    chosen: Choice,
    option: str,
    unsettled: Warn,
    pair_option: str | None = None,
    taken: Sequence[str] = (),
) -> list[str]:
    """Returns the text columns: the user's choice, the obvious one, or those whose cells plainly hold texts.

    The `taken` columns already have another role.
    """
    if chosen or chosen == 0:
        return chosen_columns(table, chosen, option)
    found = [choose_column(table, None, TEXT, option)] if obvious_columns(table, TEXT) else likely_texts(table)
    if not found:
        likely = [own.name for own in profiles(table, table.columns) if own.is_text]
        raise InputError(f"{unclear(table, 'text', option, likely)}{_other_ways(table, likely, option, pair_option)}")
    others = profiles(table, [name for name in table.columns if name not in (*found, *taken)], to_end=False)
    named = [own for own in others if _PARTS_OF_A_TEXT.fullmatch(plain(own.name))]
    # To a classifier, a subject or an answer with few values may be the label.
    unread = [own.name for own in others if own.is_prose or (own in named and not (pair_option and own.is_category))]
    if unread:
        texts = [name for name in table.columns if name in (*found, *unread)]
        unsettled(
            f"{table.name} has text in {listing(texts)}: choose with {option} {as_typed(table, found)}."
            f"{_other_ways(table, texts, option, pair_option)}"
        )
    return found


def _other_ways(table: Table, texts: list[str], option: str, pair_option: str | None) -> str:
    joined = f" To join them, set {option} {as_typed(table, texts)}." if texts[1:] else ""
    is_pair = pair_option and len(texts) == 2
    return joined + (f" For a pair, set {pair_option} {as_typed(table, texts[1:])}." if is_pair else "")


def column_names(chosen: Choice | list[str]) -> list[str]:
    """Returns every name that a choice of columns may mean."""
    if isinstance(chosen, list):
        return list(map(str, chosen))
    return [] if chosen is None else [str(chosen), *str(chosen).split(",")]
