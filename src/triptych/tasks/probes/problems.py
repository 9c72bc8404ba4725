"""The probes. Each draws a sequence of symbols, and knows the answer that is due at each of them."""

import itertools
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np

from triptych.errors import InputError, listing, require

NO_ANSWER = -100
LONGER = (2, 4)
"""Some held-out examples are this many times as long as the longest in training."""


class Probe(ABC):
    """A generated problem. `length` is its longest training length, and `symbols` is how many answers there are."""

    default_symbols: ClassVar[int]
    unit: ClassVar[str] = "tokens"
    """A length is counted in this unit."""

    def __init__(self, length: int, symbols: int | None = None) -> None:
        self.length, self.symbols = length, symbols or self.default_symbols

    @property
    @abstractmethod
    def vocabulary(self) -> list[str]:
        """Lists the symbols, with those that can be answers first."""

    @abstractmethod
    def draw(self, random: np.random.Generator, length: int) -> np.ndarray: ...

    @abstractmethod
    def answers(self, tokens: np.ndarray) -> np.ndarray:
        """Gives each token's answer: a symbol, or NO_ANSWER where nothing is asked."""

    def scored(self, tokens: np.ndarray) -> np.ndarray:
        """Gives the answers that count in a held-out example."""
        return self.answers(tokens)

    def length_of(self, tokens: np.ndarray) -> int:
        return len(tokens)

    @property
    def trained_lengths(self) -> list[int]:
        return [self.length]

    @property
    def accuracies(self) -> dict[int, str]:
        """Names the metric for each length of the held-out examples. The trained length comes first."""
        shorter = {length: f"accuracy_at_{length}" for length in self.trained_lengths[:-1]}
        return {self.length: "accuracy"} | {n * self.length: f"accuracy_{n}x" for n in LONGER} | shorter

    def spell(self, tokens: np.ndarray) -> str:
        vocabulary = self.vocabulary
        return " ".join(vocabulary[token] for token in tokens if token != NO_ANSWER)

    def read(self, text: str) -> np.ndarray:
        words = text.split()
        for word in words:
            if word not in self._ids:
                raise InputError(f"This probe has no symbol {word[:40]!r}. Put spaces between {listing(self._ids)}.")
        return np.array([self._ids[word] for word in words], dtype=np.int64)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.vocabulary)}


class Recall(Probe):
    """Multi-query associative recall (Arora et al., 2024): pairs of a key and its value, and then each key once."""

    default_symbols, unit = 64, "pairs"
    _GAP = 6
    """Blanks before the questions put every pair out of the reach of two convolutions over four tokens. Short examples
    have fewer, so that a mixer which starts out forgetful can find the rule on those."""

    def __init__(self, length: int, symbols: int | None = None) -> None:
        super().__init__(length, symbols)
        most = max(LONGER) * length
        require(
            most <= self.symbols,
            f"Recall is scored on up to {most} pairs, and each needs a key of its own: set --data.symbols {most}.",
        )

    @cached_property
    def vocabulary(self) -> list[str]:
        return [f"{kind}{number}" for kind in "vk" for number in range(self.symbols)] + ["."]

    def draw(self, random: np.random.Generator, length: int) -> np.ndarray:
        gap = min(self._GAP, self._GAP * length // self.length)
        tokens = np.empty(3 * length + gap, dtype=np.int64)
        pairs, blanks, questions = tokens[: 2 * length], tokens[2 * length : -length], tokens[-length:]
        pairs[::2] = questions[:] = self.symbols + random.choice(self.symbols, length, replace=False)
        pairs[1::2] = random.integers(self.symbols, size=length)
        blanks.fill(2 * self.symbols)
        random.shuffle(questions)
        return tokens

    def answers(self, tokens: np.ndarray) -> np.ndarray:
        values, answers, previous = dict[int, int](), [], 0
        for token in tokens.tolist():
            answers.append(values.get(token, NO_ANSWER))
            if token < self.symbols <= previous < 2 * self.symbols:
                values[previous] = token
            previous = token
        return np.array(answers, dtype=np.int64)

    def length_of(self, tokens: np.ndarray) -> int:
        return int((tokens < self.symbols).sum())

    @property
    def trained_lengths(self) -> list[int]:
        """A model finds the rule on a few pairs long before it would on many."""
        return sorted({max(1, self.length // share) for share in (8, 4, 2, 1)})


class SelectiveCopy(Probe):
    """Gu and Dao, 2023: a few symbols scattered among blanks, to repeat in order, one at each question mark."""

    default_symbols = 16
    _COPIED = 8

    def __init__(self, length: int, symbols: int | None = None) -> None:
        super().__init__(length, symbols)
        require(length > self._COPIED, f"data.length must be above {self._COPIED}, the symbols that are copied.")

    @cached_property
    def vocabulary(self) -> list[str]:
        return [*map(str, range(self.symbols)), ".", "?"]

    def draw(self, random: np.random.Generator, length: int) -> np.ndarray:
        tokens = np.full(length + self._COPIED, self.symbols)
        tokens[length:] = self.symbols + 1
        tokens[random.choice(length, self._COPIED, replace=False)] = random.integers(self.symbols, size=self._COPIED)
        return tokens

    def answers(self, tokens: np.ndarray) -> np.ndarray:
        answers, symbols = np.full(len(tokens), NO_ANSWER), tokens[tokens < self.symbols]
        questions = np.flatnonzero(tokens == self.symbols + 1)[: len(symbols)]
        answers[questions] = symbols[: len(questions)]
        return answers

    def length_of(self, tokens: np.ndarray) -> int:
        return int((tokens <= self.symbols).sum())


class StateTracking(Probe):
    """The product of all the group's elements so far (Merrill et al., 2024)."""

    @property
    @abstractmethod
    def products(self) -> list[list[int]]:
        """Gives the group's table, indexed by the state so far and the next element. Element 0 is the identity."""

    def draw(self, random: np.random.Generator, length: int) -> np.ndarray:
        return random.integers(self.symbols, size=length)

    def answers(self, tokens: np.ndarray) -> np.ndarray:
        products = self.products
        return np.array(list(itertools.accumulate(tokens.tolist(), lambda a, b: products[a][b])), dtype=np.int64)

    def scored(self, tokens: np.ndarray) -> np.ndarray:
        """Scores only the later half. The first answers need no state, and a long example begins like a short one."""
        return np.where(np.arange(len(tokens)) < len(tokens) // 2, NO_ANSWER, self.answers(tokens))


class Parity(StateTracking):
    """The sum so far, modulo the number of symbols."""

    default_symbols = 2

    @cached_property
    def vocabulary(self) -> list[str]:
        return list(map(str, range(self.symbols)))

    @cached_property
    def products(self) -> list[list[int]]:
        return [[(a + b) % self.symbols for b in range(self.symbols)] for a in range(self.symbols)]


class Permutation(StateTracking):
    """Rearrangements of a few letters, one after the other. Their order matters, so counting does not do."""

    default_symbols = 6
    _LETTERS: ClassVar[dict[int, str]] = {6: "abc", 24: "abcd", 120: "abcde"}

    def __init__(self, length: int, symbols: int | None = None) -> None:
        super().__init__(length, symbols)
        require(self.symbols in self._LETTERS, "data.symbols must be 6, 24 or 120: the orders of 3, 4 or 5 letters.")

    @cached_property
    def vocabulary(self) -> list[str]:
        return list(map("".join, itertools.permutations(self._LETTERS[self.symbols])))

    @cached_property
    def products(self) -> list[list[int]]:
        def rearranged(state: str, move: str) -> str:
            return "".join(state[ord(letter) - ord("a")] for letter in move)

        return [[self._ids[rearranged(state, move)] for move in self.vocabulary] for state in self.vocabulary]


class Swaps(Permutation):
    """Each move swaps the letters at two random places, which may be the same. One reflection does that to a state."""

    @cached_property
    def _moves(self) -> np.ndarray:
        letters = self._LETTERS[self.symbols]
        orders = (letters.translate(str.maketrans(a + b, b + a)) for a, b in itertools.product(letters, repeat=2))
        return self.read(" ".join(orders))

    def draw(self, random: np.random.Generator, length: int) -> np.ndarray:
        return self._moves[random.integers(len(self._moves), size=length)]


PROBES: dict[str, type[Probe]] = {
    "probe:recall": Recall,
    "probe:selective-copy": SelectiveCopy,
    "probe:parity": Parity,
    "probe:permutation": Permutation,
}


def build_probe(path: str, length: int, symbols: int | None, *, swaps: bool) -> Probe:
    require(path in PROBES, f"data.path must be one of {listing(PROBES)}, not {path!r}.")
    require(not swaps or PROBES[path] is Permutation, "data.swaps is for probe:permutation: set --data.swaps false.")
    return (Swaps if swaps else PROBES[path])(length, symbols)
