"""How often a study calls variants different that do not differ. It simulates scores, and trains nothing.

python -m benchmarks.null_studies [STUDIES]
"""

import sys
from collections.abc import Callable

import numpy as np

from triptych.evaluation.scorer import Metric
from triptych.studies.records import Record, Scores
from triptych.studies.tuning import Search
from triptych.studies.verdicts import Comparison, compare

Shape = tuple[int, int, int]
"""Scores, variants and seeds."""
Draw = Callable[[np.random.Generator, Shape], np.ndarray]
"""Gives a run's score by those three, and by the learning rate if there is a search."""
_SCORE = Metric("score", higher_is_better=True)


def normal(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """A seed moves all variants alike, as shared batches do."""
    return random.normal(size=shape) + random.normal(size=(shape[0], 1, shape[2]))


def skewed(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """As under a ceiling."""
    return -random.lognormal(size=shape)


def tuned(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Four rates, so near in their effect that the search often misses the best. The first seed is the search's."""
    return np.stack([normal(random, (*shape[:2], 1 + shape[2])) - loss for loss in (4, 1, 0, 2)], axis=-1)


def solved_or_not(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """For one score in six, a run either finds the rule or stays at chance, each half of the time."""
    scores = normal(random, shape)
    scores[::6] += 50 * random.integers(2, size=scores[::6].shape)
    return scores


NOISES: dict[str, Draw] = {"normal": normal, "skewed": skewed, "tuned": tuned, "solved or not": solved_or_not}
SHAPES = [(1, 2, 3), (3, 3, 3), (18, 3, 5), (18, 14, 5)]


def comparisons(runs: np.ndarray) -> list[Comparison]:
    def scores(values: np.ndarray) -> Scores:
        return {_SCORE.name: dict(enumerate(values.tolist()))}

    def record(task: int, variant: int) -> Record:
        names = {"config": str(task), "variant": str(variant), "label": str(variant), "compared": [_SCORE]}
        if (own := runs[task, variant]).ndim == 1:
            return Record(**names, scores=scores(own))
        search = Search(_SCORE.name, dict(enumerate(own[0].tolist(), 1)), 1 + int(own[0].argmax()))
        by_rate = dict(enumerate(map(scores, own[1:].T), 1))
        return Record(**names, scores=by_rate[search.best], search=search, rematches=by_rate)

    return compare([record(*place) for place in np.ndindex(runs.shape[:2])])


def false_verdicts(draw: Draw, shape: Shape, studies: int) -> tuple[float, float]:
    """The share of studies with any verdict of better or worse: without the correction, and with it."""
    random, plain, corrected, different = np.random.default_rng(0), 0, 0, {"better", "worse"}
    for _ in range(studies):
        rows = comparisons(draw(random, shape))
        plain += any(row.verdict in different for row in rows)
        corrected += any(row.corrected_verdict in different for row in rows)
    return plain / studies, corrected / studies


def main(studies: int) -> None:
    print("| scores | variants | seeds | uncorrected |", " | ".join(NOISES), "|\n|" + " --- |" * (4 + len(NOISES)))
    for shape in SHAPES:
        shares = [false_verdicts(draw, shape, studies) for draw in NOISES.values()]
        cells = [*shape, *(f"{share:.1%}" for share in (shares[0][0], *(corrected for _, corrected in shares)))]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
