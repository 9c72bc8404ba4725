"""Guesses from a column's or a file's name which rows belong together."""

import re
from pathlib import PurePath

_INDIVIDUALS = {"patient", "participant", "mrn"}
_ENTITIES = _INDIVIDUALS | {
    *("person", "speaker", "author", "writer", "user", "username", "customer", "client", "reviewer", "student"),
    *("session", "conversation", "dialog", "dialogue", "thread", "book", "video", "recording"),
    *("subject", "group", "interviewee", "respondent", "pid", "uid", "asin"),
}
_ENTITIES_IF_NUMBERED = _ENTITIES | {
    *("account", "member", "employee", "case", "study", "visit", "encounter", "admission", "lesion"),
    *("slide", "family", "household", "doc", "document", "article", "story", "prompt", "product", "ticket"),
}
_KINDS = {
    *("label", "class", "subclass", "category", "subcategory", "cat", "topic", "intent", "tag", "genre", "type"),
    *("status", "priority", "lang", "language", "target", "species", "breed", "annotator", "worker", "rater"),
}
"""An id of one of these says what a row is like, or who labelled it, and not where it comes from."""
_ID = "id|uuid|guid"
_NUMBERED = re.compile(rf"({'|'.join(_ENTITIES_IF_NUMBERED)})({_ID}|key|code|no|nr|nbr|num|number|name)")
_IN_FILE_NAME = re.compile(r"(?<![a-z])(patient|participant|subject|sub(?=-)|person|speaker)[ _-]?(?:id)?[ _-]?0*(\d+)")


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
    return None if stem == parts or names_a_kind(column) else "".join(stem) or "id"


def fewest_groups(column: str) -> int:
    """Gives the number of values from which a column forms groups. Two speakers may just be "agent" and "customer"."""
    if is_individual(column):
        return 2
    return 5 if entity_of(column) in _ENTITIES - {"subject", "group"} else 10


def is_individual(column: str) -> bool:
    """A bare `subject` may be that of a lesson or an email, and `subject_id` is a person."""
    entity = entity_of(column)
    return entity in _INDIVIDUALS or (entity == "subject" and words(column) != ["subject"])


def is_known_entity(column: str) -> bool:
    return entity_of(column) in _ENTITIES_IF_NUMBERED


def names_a_kind(column: str) -> bool:
    return bool(_KINDS & set(words(column)))


def is_shared_text(column: str) -> bool:
    """Tells whether a column holds a text that several examples may be about."""
    return "".join(words(column)) in ("premise", "context", "passage", "paragraph")


def groups_in_path(path: PurePath) -> dict[str, str]:
    """Finds each entity and its number in a path such as `patient07/slice3.png` or `person12_virus_4.jpeg`."""
    return dict(_IN_FILE_NAME.findall(path.as_posix().lower()))
