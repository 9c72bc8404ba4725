"""How often a study's verdicts are false, and whether the seeds that it asks for settle them. Nothing trains.

python -m benchmarks.simulated_studies [STUDIES]
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from triptych.evaluation.scorer import Metric
from triptych.studies.comparisons import MOST_SEEDS, Comparison
from triptych.studies.records import Record, Scores
from triptych.studies.statistics import rounds_of
from triptych.studies.tuning import SEARCH_SEEDS, Search, choose_rate
from triptych.studies.verdicts import BETTER, EQUIVALENT, UNDECIDED, WORSE

Draw = Callable[[np.random.Generator, int], np.ndarray]
"""Gives so many runs' scores, as (variant, learning rate, seed). A seed's standard deviation is about 1."""
_SCORE = Metric("score", higher_is_better=True)
_GAP = 50
"""A run that finds the rule scores this much more than one that does not."""


def normal(random: np.random.Generator, seeds: int) -> np.ndarray:
    return random.normal(size=(2, 1, seeds))


def paired(random: np.random.Generator, seeds: int) -> np.ndarray:
    """A seed moves both variants alike, as a shared start does."""
    return normal(random, seeds) + 2 * random.normal(size=seeds)


def skewed(random: np.random.Generator, seeds: int) -> np.ndarray:
    """As under a ceiling."""
    return -random.lognormal(size=(2, 1, seeds))


def coarse(random: np.random.Generator, seeds: int) -> np.ndarray:
    """As on a test split of a few examples, where many scores tie."""
    return 2 * random.binomial(2, 0.8, size=(2, 1, seeds)).astype(float)


def solved_or_not(random: np.random.Generator, seeds: int) -> np.ndarray:
    return normal(random, seeds) + _GAP * (random.random((2, 1, seeds)) < 0.5)


def mostly_solved(random: np.random.Generator, seeds: int) -> np.ndarray:
    return normal(random, seeds) + _GAP * (random.random((2, 1, seeds)) < 0.85)


def tuned(random: np.random.Generator, seeds: int) -> np.ndarray:
    """Four rates, so near in their effect that the search often misses the best."""
    return random.normal(size=(2, 4, seeds)) - np.array([3, 1, 0, 2])[:, None]


def tuned_and_solved(random: np.random.Generator, seeds: int) -> np.ndarray:
    """The rate decides how often a run finds the rule."""
    return random.normal(size=(2, 3, seeds)) + _GAP * (random.random((2, 3, seeds)) < np.array([[0.3], [0.9], [0.5]]))


NOISES: dict[str, Draw] = {
    draw.__name__.replace("_", " "): draw
    for draw in (normal, paired, skewed, coarse, solved_or_not, mostly_solved, tuned, tuned_and_solved)
}


class Shape(NamedTuple):
    scores: int
    seeds: int
    max_seeds: int


SHAPES = [Shape(1, 3, 3), Shape(3, 5, 5), Shape(2, 4, 10), Shape(12, 6, 24)]


def judged(runs: np.ndarray, shape: Shape, margin: float) -> Comparison:
    """Takes one comparison through its rounds, as a study does. The first seeds are the search's."""
    rounds, searched = rounds_of(shape.seeds, shape.max_seeds), len(SEARCH_SEEDS)

    def search_of(own: np.ndarray) -> Search:
        results = {
            rate: [{"metrics": {f"validation/{_SCORE.name}": score}, "training": {}} for score in scores]
            for rate, scores in enumerate(own[:, :searched].tolist(), 1)
        }
        return choose_rate(_SCORE, results) if len(own) > 1 else Search(_SCORE.name, {}, 1)

    def record(own: np.ndarray, search: Search, seeds: int) -> Record:
        by_rate: dict[float, Scores] = {
            rate: {_SCORE.name: dict(enumerate(scores[searched : searched + seeds].tolist()))}
            for rate, scores in enumerate(own, 1)
        }
        facts = {"config": "", "variant": "", "label": "", "compared": [_SCORE], "margins": {_SCORE.name: margin}}
        return Record(**facts, rounds=rounds, scores=by_rate[search.best or 1], search=search, rematches=by_rate)

    sides = [(own, search_of(own)) for own in runs]
    for seeds in rounds:
        row = Comparison(record(*sides[0], seeds), _SCORE, record(*sides[1], seeds), shape.scores)
        if not row.wants_seeds:
            break
    return row


def drawn(draw: Draw, random: np.random.Generator, seeds: int, shift: float) -> np.ndarray:
    return draw(random, len(SEARCH_SEEDS) + seeds) + np.array([shift, 0])[:, None, None]


def share_with(verdicts: set[str], draw: Draw, shape: Shape, shift: float, margin: float, studies: int) -> float:
    """Gives the share of studies with any of these verdicts, if the variant is `shift` ahead in every score."""
    random = np.random.default_rng(0)

    def is_found() -> bool:
        runs = [drawn(draw, random, shape.max_seeds, shift) for _ in range(shape.scores)]
        return any(judged(own, shape, margin).verdict in verdicts for own in runs)

    return sum(is_found() for _ in range(studies)) / studies


def false_differences(draw: Draw, shape: Shape, studies: int) -> float:
    """The margin is tiny, so that it hides no false verdict."""
    return share_with({BETTER, WORSE}, draw, shape, 0, 1e-9, studies)


def false_equivalences(draw: Draw, shape: Shape, studies: int) -> float:
    """The margin is wide, so that the seeds can show equivalence at all."""
    return share_with({EQUIVALENT}, draw, shape, 3, 3, studies)


def settled(draw: Draw, shape: Shape, shift: float, margin: float, cases: int) -> float | None:
    """Gives the share of undecided comparisons that the seeds which they ask for do settle, if there are any."""
    random, outcomes = np.random.default_rng(0), list[bool]()
    for _ in range(10 * cases):
        runs = drawn(draw, random, MOST_SEEDS, shift)
        if needed := judged(runs, shape, margin).seeds_needed:
            outcomes.append(judged(runs, shape._replace(max_seeds=needed), margin).verdict != UNDECIDED)
        if len(outcomes) == cases:
            return float(np.mean(outcomes))
    return None


def _print_table(header: list[str], rows: Callable[[Shape], list[float | None]]) -> None:
    print(f"\n| scores | seeds | {' | '.join(header)} |\n|" + " --- |" * (2 + len(header)))
    for shape in SHAPES:
        seeds = " to ".join(map(str, sorted({shape.seeds, shape.max_seeds})))
        cells = ("" if share is None else f"{share:.1%}" for share in rows(shape))
        print(f"| {shape.scores} | {seeds} | {' | '.join(cells)} |", flush=True)


def main(studies: int) -> None:
    print("Equal variants, called better or worse:")
    _print_table(list(NOISES), lambda shape: [false_differences(draw, shape, studies) for draw in NOISES.values()])
    print("\nVariants that differ by the margin, called equivalent:")
    _print_table(list(NOISES), lambda shape: [false_equivalences(draw, shape, studies) for draw in NOISES.values()])
    print("\nUndecided comparisons that the stated seeds settle, by the true difference and the margin:")
    cases = [(0, 1), (0.5, 1), (1, 1), (0, 0.3), (0.5, 0.3)]
    header = [f"{shift}; {margin}" for shift, margin in cases]
    for draw in (normal, tuned):
        print(f"\n{draw.__name__}:")
        _print_table(header, lambda shape, draw=draw: [settled(draw, shape, *case, studies // 10) for case in cases])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
