"""Puts verdicts into words: a study's conclusion, each variant's standing, and the reason for one cell."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from triptych.studies.comparisons import Comparison
from triptych.studies.report.columns import MARKS, Column, has_one_seed
from triptych.studies.verdicts import (
    AT_CHANCE,
    BETTER,
    EQUIVALENT,
    NOT_JUDGED,
    OTHER_TOKENS,
    SEEDS_FAILED,
    STILL_IMPROVING,
    UNDECIDED,
    VERDICTS,
    WORSE,
)

NO_VERDICT = "no verdict"
MEANINGS = {
    BETTER: "better",
    WORSE: "worse",
    EQUIVALENT: "equivalent: within the margin",
    UNDECIDED: "undecided: these runs do not settle it",
    AT_CHANCE: "no verdict: both are at chance",
    STILL_IMPROVING: "no verdict: one was still improving",
}
_MOST_NAMED = 3
"""A headline names this many scores, and counts more."""
_CLAIMS = {BETTER: "is better than", WORSE: "is worse than", EQUIVALENT: "is equivalent to"}
_REASONS = {
    BETTER: "The interval excludes zero.",
    WORSE: "The interval excludes zero.",
    EQUIVALENT: "The interval lies within the margin.",
    AT_CHANCE: "Neither does better than guessing, so the difference says nothing.",
    STILL_IMPROVING: "Runs were still improving when they reached their cap, so longer training may change the order.",
    SEEDS_FAILED: "A fifth or more of one side's runs failed, so the mean of the others flatters it.",
    NOT_JUDGED: "This task's scores are only shown.",
    OTHER_TOKENS: "The two have different tokenizers, so their scores for each token cannot be compared.",
}


class Standing(NamedTuple):
    """Holds all of one variant's comparisons, by their verdict."""

    label: str
    is_control: bool
    cells: dict[str, list[tuple[Column, Comparison]]]

    @property
    def tally(self) -> str:
        (verdict, first), *others = self.cells.items()
        return ", ".join([f"{verdict} on {counted(len(first), 'score')}", *(f"{v} on {len(c)}" for v, c in others)])

    @property
    def lines(self) -> list[str]:
        places = {v: [f"{own.place} ({amount(own, row)})" for own, row in cells] for v, cells in self.cells.items()}
        return [f"{MARKS.get(verdict, ' ')} {verdict}: {'; '.join(own)}" for verdict, own in places.items()]


def standings(columns: Sequence[Column], labels: Sequence[str]) -> list[Standing]:
    found = []
    for label in labels:
        own = [(column, row) for column in columns if (row := column.row_of(label)) and row.baseline]
        cells = {kind: [cell for cell in own if kind_of(cell[1]) == kind] for kind in (*VERDICTS, NO_VERDICT)}
        if own:
            found.append(Standing(label, own[0][1].record.is_control, {k: v for k, v in cells.items() if v}))
    return found


def kind_of(row: Comparison) -> str:
    return row.verdict if row.verdict in VERDICTS else NO_VERDICT


def amount(column: Column, row: Comparison) -> str:
    """Gives the size of a difference, or the reason that it has no verdict."""
    if row.difference and (row.verdict in VERDICTS or has_one_seed(row)):
        return f"{column.difference_bound(row)}{column.number(row.difference.mean, '+')} {column.unit}"
    return row.verdict.removeprefix(f"{NO_VERDICT}: ")


def headline(found: Sequence[Standing], baseline: str) -> str:
    """States the conclusion in one sentence."""
    rivals = [own for own in found if not own.is_control] or found
    if not rivals:
        return "Scores without verdicts"
    if all(has_one_seed(row) for own in rivals for cells in own.cells.values() for _, row in cells):
        return f"One seed is too few for a verdict against {baseline}"
    if len(rivals) == 1:
        return _headline_of_one(rivals[0], baseline)
    better, worse = ([own.label for own in rivals if verdict in own.cells] for verdict in (BETTER, WORSE))
    has_several = any(sum(map(len, own.cells.values())) > 1 for own in rivals)
    if winners := [label for label in better if label not in worse]:
        rest = " on some score, and not shown to be worse on any" * has_several
        return f"{joined(winners, 3)} {_is(winners)} better than {baseline}{rest}"
    if better:
        share = "All" if len(better) == len(rivals) else f"{len(better)} of"
        who = joined(better) if len(better) < 3 else f"{share} {len(rivals)} variants"
        return f"{who} {_is(better)} better than {baseline} on some score, but worse on another"
    if all(set(own.cells) == {EQUIVALENT} for own in rivals):
        return f"All {len(rivals)} variants are equivalent to {baseline}"
    start = f"None of {len(rivals)} variants is shown to be better"
    if not worse:
        return f"{start} or worse than {baseline}"
    return f"{start} than {baseline}, and {len(worse)} {_is(worse)} worse{' on some score' * has_several}"


def _headline_of_one(rival: Standing, baseline: str) -> str:
    places = {verdict: [column.place for column, _ in cells] for verdict, cells in rival.cells.items()}
    every = [place for own in places.values() for place in own]
    if len(every) > _MOST_NAMED or len(set(every)) < len(every):
        return f"{rival.label} against {baseline}: {rival.tally}"
    if len(places) == 1 and (claim := _CLAIMS.get(next(iter(places)))):
        return f"{rival.label} {claim} {baseline} on {joined(every)}"
    return f"{rival.label} against {baseline}: {', '.join(f'{v} on {joined(own)}' for v, own in places.items())}"


def _is(subjects: Sequence[str]) -> str:
    return "are" if len(subjects) > 1 else "is"


def reason(column: Column, row: Comparison) -> str:
    """Explains one cell."""
    if not (row.baseline and (gap := row.difference)):
        return ""
    text = f"Over {counted(len(row.seeds), 'seed')} of both, it differs from {row.baseline.label} by "
    text += f"{column.number(gap.mean, '+')} {column.unit}"
    if gap.half_width is not None:
        low, high = (column.number(gap.mean + side * gap.half_width, "+") for side in (-1, 1))
        text += f", with an interval from {low} to {high}"
    if upset := row.upset:
        text += f". That is with {upset.side.label} at the learning rate {upset.rate:g}, which its search passed over"
    return f"{text}. {_why_undecided(row) if row.verdict == UNDECIDED else _REASONS.get(row.verdict, '')}".strip()


def _why_undecided(row: Comparison) -> str:
    assert row.difference
    if row.hinges_on_rates:
        return "The two were tuned to different learning rates, which could explain that."
    size, half_width = abs(row.difference.mean), row.difference.half_width
    if half_width is None:
        return "So few seeds give no interval that can be trusted."
    if size + half_width < row.margin:
        return "That is within the margin, but so few seeds could miss a run that fails."
    if size > half_width:
        return "That is so small that it may yet prove equivalent."
    return "The interval holds both zero and differences beyond the margin."


def intervals_key(columns: Iterable[Column]) -> str:
    """Explains the bars of the differences, and why any is missing."""
    gaps = [(row, row.difference) for column in columns for row in column.rows if row.difference]
    lacks_seeds = any(gap.half_width is None and (row.verdict == UNDECIDED or has_one_seed(row)) for row, gap in gaps)
    if all(gap.half_width is None for _, gap in gaps):
        return "The differences have no intervals yet, since there are too few seeds." * lacks_seeds
    return "A bar is the interval that the verdict is read from." + " Too few seeds give no bar." * lacks_seeds


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined(parts: Iterable[str], most: int = 8) -> str:
    names = list(dict.fromkeys(parts))
    names = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    comma = "; " if any("," in name for name in names) else ", "
    return " and ".join(filter(None, [comma.join(names[:-1]), *names[-1:]]))


def seeds_of(rows: Iterable[Comparison]) -> str:
    """Says how many seeds the rows have."""
    counts = [len(row.values) for row in rows if row.values] or [0]
    return f"{min(counts)} to " * (min(counts) < max(counts)) + counted(max(counts), "seed")


def seed_numbers(columns: Iterable[Column]) -> str:
    """Names the seeds, of which each variant has the first so many."""
    seeds = [seed for column in columns for row in column.rows for seed in row.values]
    if len(set(seeds)) < 2:
        return f"The seed is {seeds[0]}." if seeds else ""
    return f"The seeds run from {min(seeds)} to {max(seeds)}."
