"""Finds, for each token of one model, the token of another that covers the same place in the input."""

from difflib import SequenceMatcher

from triptych.inspection.attention import Attention
from triptych.models.subjects import UNKNOWN, Labels


def matches(attention: Attention, kind: str, other: Attention) -> dict[str, list[int | None]]:
    """Matches the queries of one kind of attention with those of each kind in `other` that run over the same text."""
    own = attention.maps[kind].queries
    found = {}
    for other_kind, chosen in other.maps.items():
        if _is_in_output(attention, kind) != _is_in_output(other, other_kind):
            continue
        if own.texts == chosen.queries.texts:
            found[other_kind] = list[int | None](range(len(own)))
        elif attention.grid and other.grid:
            found[other_kind] = _patch_matches(own, attention.grid, chosen.queries, other.grid)
        else:
            found[other_kind] = _text_matches(own, chosen.queries)
    return found


def _is_in_output(attention: Attention, kind: str) -> bool:
    """The queries of a translator's decoder are in its own output, and all others in the input."""
    return "cross" in attention.maps and kind != "encoder"


def _patch_matches(own: Labels, grid: tuple[int, int], other: Labels, other_grid: tuple[int, int]) -> list[int | None]:
    """Matches each patch with the one under its centre."""
    (rows, columns), (other_rows, other_columns) = grid, other_grid
    first = len(other) - other_rows * other_columns
    found: list[int | None] = [0 if first else None] * (len(own) - rows * columns)
    for row in range(rows):
        start = first + int((row + 0.5) * other_rows / rows) * other_columns
        found += [start + int((column + 0.5) * other_columns / columns) for column in range(columns)]
    return found


def _text_matches(own: Labels, other: Labels) -> list[int | None]:
    """Aligns the letters that the models read, since either may cut the text or drop characters from it."""
    (letters, _, starts), (other_letters, owners, _) = _letters(own), _letters(other)
    places: dict[int, int] = {}
    edits = SequenceMatcher(None, letters, other_letters, autojunk=False).get_opcodes()
    for _, start, end, other_start, other_end in edits:
        if other_start < other_end:
            for place in range(start, end):
                places[place] = owners[other_start + (place - start) * (other_end - other_start) // (end - start)]
    found: list[int | None] = []
    for label, start in zip(own.items, starts, strict=True):
        if label.is_control and start in (0, len(letters)):
            found.append(len(other) - 1 if start else 0)
        else:
            found.append(places.get(min(start, len(letters) - 1)))
    return found


def _letters(labels: Labels) -> tuple[str, list[int], list[int]]:
    """Returns the text without white space, the token that owns each letter, and the letter where each token starts."""
    letters, owners, starts = "", [], []
    for token, label in enumerate(labels.items):
        new = "" if label.is_control else "".join(label.text[label.shared :].replace(UNKNOWN, "").split())
        starts.append(max(0, len(letters) - label.shared))
        letters += new
        owners += [token] * len(new)
    return letters, owners, starts
