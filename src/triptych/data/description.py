"""What the data decides about a model. It is saved with the run, and the user never types it."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from triptych.data.tokenizer import Tokenizer
from triptych.nn.generation import NO_RULES, Generation
from triptych.nn.tokens import OWN_CONTROL, ControlTokens, Template


@dataclass(frozen=True, kw_only=True)
class Description:
    """A task's own holds plain values, such as its classes or its image size."""

    reading: dict[str, Any] = field(default_factory=dict, hash=False)
    """What training's tables settled, so that new ones are read alike."""

    @property
    def input_columns(self) -> list[str]:
        """The columns of training, which a table to predict on is expected to have too."""
        return []

    @property
    def identity(self) -> dict[str, Any]:
        """What of it changes the data of a run that starts from this model."""
        return asdict(self)

    def inherited_options(self, options: Any) -> dict[str, Any]:
        """The data settings that such a run takes from this model, given those that it has so far."""
        return {}


@dataclass(frozen=True, kw_only=True)
class TextDescription(Description):
    """Of a model that has a tokenizer."""

    vocabulary_size: int
    max_length: int
    control: ControlTokens = OWN_CONTROL
    positions: int | None = None
    """How many tokens a published model can take, if that is more than the `max_length` that it is meant to read."""

    @property
    def longest(self) -> int:
        return max(self.max_length, self.positions or 0)

    @property
    def template(self) -> Template:
        return self.control.template or self.own_template()

    def own_template(self) -> Template:
        """That of a model whose tokenizer brings none."""
        control = self.control
        before, after = ((token,) * control.frame_documents for token in (control.start, control.end))
        return Template(before=before, after=after, between=(control.end,) * control.separators, second_segment=1)

    @property
    def room(self) -> int:
        """The most tokens of a text's own."""
        return self.max_length - self.template.added

    @property
    def identity(self) -> dict[str, Any]:
        return asdict(self.control)

    def inherited_options(self, options: Any) -> dict[str, Any]:
        own = {"tokens": "subwords", "vocabulary_size": None, "lowercase": False}
        return own | {"max_length": min(options.max_length, self.max_length)}


@dataclass(frozen=True, kw_only=True)
class WriterDescription(TextDescription):
    """Of a model that writes tokens."""

    generation: Generation = NO_RULES

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | asdict(self.generation)


@dataclass(frozen=True)
class Preprocessing:
    """That of the model which a run starts from. New data must be prepared the same way."""

    description: Any
    tokenizer: Tokenizer | None
    trained_on: Path | None = field(default=None, kw_only=True)
    """The file that records what it and its ancestors were trained on. A published model has none."""

    @property
    def identity(self) -> list[object]:
        record = self.trained_on and hashlib.sha256(self.trained_on.read_bytes()).hexdigest()
        return [self.description.identity, self.tokenizer and self.tokenizer.to_json(), record]


Described = TypeVar("Described", bound=Description)
