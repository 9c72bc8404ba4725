"""Names a model's possible answers, and defines the logit difference that patching and the logit lens follow."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.data.tokenizer import Tokenizer
from triptych.errors import listing, require
from triptych.models.subjects import Label

logger = logging.getLogger(__name__)


def _by_number(text: str) -> dict[int, bool]:
    require(text.isdecimal(), f"This model's answers have no names: give the number of an output, not {text!r}.")
    return {int(text): True}


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


@dataclass(frozen=True)
class Answers:
    """Describes the answers that a network chooses among, whose logits are the last row of its output."""

    name: Callable[[int], str] = str
    find: Callable[[str], dict[int, bool]] = _by_number
    """Finds the answers that a user's text may mean, and tells for each whether it covers the whole text."""
    values: Callable[[Tensor], Tensor] = _softmax
    """Turns logits into probabilities, or into a regressor's values."""
    compete: bool = True
    """Answers compete if they share a softmax, under which only differences between logits count."""
    unit: str = "probability"
    arguments: tuple[Any, ...] = ()
    """The network takes these arguments after its inputs."""

    @classmethod
    def among(cls, names: Sequence[str], **more: Any) -> Self:
        def find(text: str) -> dict[int, bool]:
            alike = [number for number, name in enumerate(names) if name.casefold() == text.casefold()]
            require(alike, f"{text!r} is not among this model's answers, {listing(names)}.")
            return dict.fromkeys([names.index(text)] if text in names else alike, True)

        return cls(names.__getitem__, find, **more)

    @classmethod
    def of_tokens(cls, tokenizer: Tokenizer) -> Self:
        def name(token: int) -> str:
            return Label(tokenizer.name(token)).shown

        def find(shown: str) -> dict[int, bool]:
            text, found = shown.translate(str.maketrans("␣↵⇥", " \n\t")), {}
            if (control := tokenizer.find("▁" if text == " " else text)) is not None:
                return {control: True}
            # A word has other tokens after a space, and few people type that space, so both forms are tried.
            for ids in tokenizer.encode([text] if text[:1].isspace() else [f" {text}", text]):
                if ids[1:] and tokenizer.name(ids[0]) == " " and not text[:1].isspace():
                    del ids[0]
                if ids and ids[0] != tokenizer.unknown:
                    found[ids[0]] = len(ids) == 1
            require(text and found, f"The model has no token for {shown!r}.")
            return found

        return cls(name, find, arguments=(_last_row,))

    def logits(self, network: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        """Runs the network, and returns logits of shape (batch, answers)."""
        output = network(*inputs, *self.arguments)
        return output.reshape(len(output), -1, output.shape[-1])[:, -1]

    def likeliest(self, text: str, logits: Tensor) -> int:
        found = {number: is_whole for number, is_whole in self.find(str(text)).items() if number < len(logits)}
        require(found, f"This model has no answer {text!r}.")
        chosen = max(found, key=lambda number: float(logits[number]))
        if not found[chosen]:
            logger.warning(f"{text!r} is several tokens, so only its first, {self.name(chosen)}, is followed.")
        return chosen


def _last_row(features: Tensor, table: Tensor) -> Tensor:
    return F.linear(features[:, -1:], table)


@dataclass(frozen=True)
class Contrast:
    """A logit difference: an answer's logit minus that of `against` or, under a softmax, minus the mean logit."""

    answers: Answers
    answer: int
    against: int | None = None

    def __post_init__(self) -> None:
        name = self.answers.name(self.answer)
        require(self.answer != self.against, f"Both answers are {name!r}: set it against another.")

    def __call__(self, logits: Tensor) -> Tensor:
        """Reduces logits of shape (..., answers) to differences of shape (...)."""
        if self.against is not None:
            return logits[..., self.answer] - logits[..., self.against]
        return logits[..., self.answer] - logits.mean(-1) * self.answers.compete

    @property
    def names(self) -> tuple[str, str | None]:
        return self.answers.name(self.answer), None if self.against is None else self.answers.name(self.against)

    def __str__(self) -> str:
        answer, against = self.names
        if against is None and not self.answers.compete:
            return (
                f"{answer}, in deviations from its mean" if self.answers.unit == "value" else f"the logit of {answer}"
            )
        return f"the logit of {answer} less {'the mean logit' if against is None else f'that of {against}'}"
