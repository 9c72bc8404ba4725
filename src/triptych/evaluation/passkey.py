"""The passkey test (Mohtashami and Jaggi, 2023): a model must repeat a number that is hidden in a long, dull text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from triptych.errors import require

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
"""A depth is the share of the filler that comes before the key."""
_OPENING = "A pass key is hidden below."
_FILLER = (" The road is long.", " The river runs by.", " The day goes on.", " Nothing else happens.")
_STATEMENT = " The pass key is {key}. Keep {key} in mind."
_QUESTION = " What is the pass key? The pass key is"
_KEYS = range(10_000, 100_000)
_LONGEST_BY_DEFAULT = 4096


class Haystacks:
    """Builds the texts for one model. Every length and depth hides the same keys."""

    def __init__(self, predictor: Any, samples: int, seed: int) -> None:
        encode = predictor.tokenizer.encode
        keys = np.random.default_rng(seed).choice(_KEYS, samples, replace=False)
        opening, self.question, *self.filler = encode([_OPENING, _QUESTION, *_FILLER])
        self.opening = predictor.description.opening + opening
        self.statements = encode([_STATEMENT.format(key=key) for key in keys])
        # An answer is encoded behind its question, since a text's first token can differ.
        self.answers = [both[len(self.question) :] for both in encode([f"{_QUESTION} {key}" for key in keys])]

    @property
    def shortest(self) -> int:
        return max(map(self._without_filler, self.statements, self.answers))

    def _without_filler(self, statement: list[int], answer: list[int]) -> int:
        return len(self.opening) + len(statement) + len(self.question) + len(answer)

    def pairs(self, length: int, depth: float) -> Iterator[tuple[list[int], list[int]]]:
        """Yields contexts with their answers, which together have exactly `length` tokens."""
        for statement, answer in zip(self.statements, self.answers, strict=True):
            room = length - self._without_filler(statement, answer)
            before = round(depth * room)
            yield self.opening + self._fill(before) + statement + self._fill(room - before) + self.question, answer

    def _fill(self, count: int) -> list[int]:
        """Gives so many tokens, which end where a sentence does."""
        backwards = itertools.cycle([token for sentence in self.filler for token in sentence][::-1])
        return list(itertools.islice(backwards, count))[::-1]


def default_lengths(predictor: Any, shortest: int) -> list[int]:
    """Gives up to five lengths that double, to four times the trained one where the positions allow that."""
    trained, is_learned = predictor.description.max_length, predictor.config.core.positions == "learned"
    longest = min(trained if is_learned else max(4 * trained, 2 * shortest), _LONGEST_BY_DEFAULT)
    return [longest >> halvings for halvings in range(4, 0, -1) if longest >> halvings >= shortest] + [longest]


def passkey_test(
    predictor: Any, haystacks: Haystacks, lengths: Sequence[int], depths: Sequence[float], batch_size: int | None
) -> dict[str, list[list[float]]]:
    """Gives the accuracy, and the key's mean loss in nats, with a row for each depth and a column for each length."""
    require(
        min(lengths) >= haystacks.shortest,
        f"With this model's tokenizer the test takes at least {haystacks.shortest} tokens, and not {min(lengths)}.",
    )
    cells = [
        [predictor.score_continuations(list(haystacks.pairs(length, depth)), batch_size) for length in lengths]
        for depth in depths
    ]
    log_probabilities, are_right = np.moveaxis(np.array(cells, dtype=float).mean(2), -1, 0)
    return {"accuracy": are_right.tolist(), "loss": (-log_probabilities).tolist()}
