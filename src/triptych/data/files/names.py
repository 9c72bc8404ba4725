"""Guesses from a column's or a file's name which rows belong together."""

import re
from pathlib import PurePath

_INDIVIDUALS = {"patient", "participant", "mrn"}
_ENTITIES = _INDIVIDUALS | {
    *("person", "speaker", "author", "writer", "user", "username", "customer", "client", "reviewer", "student"),
    *("session", "conversation", "dialog", "dialogue", "thread", "book", "video", "recording"),
}
_ENTITIES_IF_NUMBERED = _ENTITIES | {
    *("subject", "account", "member", "employee", "case", "study", "visit", "encounter", "admission", "lesion"),
    *("slide", "group", "family", "household", "doc", "document", "article", "story", "prompt", "product", "ticket"),
}
_KINDS = {
    *("label", "class", "subclass", "category", "subcategory", "cat", "topic", "intent", "tag", "genre", "type"),
    *("status", "priority", "lang", "language", "target", "species", "breed", "annotator", "worker", "rater"),
}
"""An id of one of these says what a row is like, or who labelled it, and not where it comes from."""
_ID = "id|uuid|guid"
_NUMBERED = re.compile(rf"({'|'.join(_ENTITIES_IF_NUMBERED)})({_ID}|key|code|no|nr|num|number|name)")
_IN_FILE_NAME = re.compile(r"(?<![a-z])(patient|participant|subject|person|speaker)[ _-]?(?:id)?[ _-]?0*(\d+)")


def words(name: str) -> list[str]:
    """`promptID`, `Prompt ID` and `prompt_id` all give "prompt" and "id"."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def entity_of(column: str) -> str | None:
    """Returns what a column identifies, such as "patient" for `Patient ID`, or None if its name suggests nothing."""
    parts = words(column)
    if numbered := _NUMBERED.fullmatch(name := "".join(parts)):
        return numbered[1]
    if name in _ENTITIES:
        return name
    stem = [word for word in parts if not re.fullmatch(_ID, word)]
    return None if stem == parts or _KINDS & set(stem) else "".join(stem) or "id"


def is_individual(entity: str) -> bool:
    """Tells whether even two values of this entity form groups. Two speakers may just be "agent" and "customer"."""
    return entity in _INDIVIDUALS | {"subject"}


def is_known_entity(entity: str) -> bool:
    return entity in _ENTITIES_IF_NUMBERED


def leads_several_pairs(column: str) -> bool:
    """Tells whether a column holds a text that recurs in several pairs, as a premise does.

    `question1` does not count: it is the equal of `question2`, and grouping by it would link the pairs into one chain.
    """
    return bool(re.fullmatch("premise|query|question|context|prompt|claim", column.strip().lower()))


def groups_in_path(path: PurePath) -> dict[str, str]:
    """Finds each entity and its number in a path such as `patient07/slice3.png` or `person12_virus_4.jpeg`."""
    return dict(_IN_FILE_NAME.findall(path.as_posix().lower()))
