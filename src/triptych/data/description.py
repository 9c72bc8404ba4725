"""Describes what the data decides about a model. It is saved with the run, and the user never types it."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from triptych.data.tokenizer import Tokenizer
from triptych.nn.generation import NO_RULES, Generation
from triptych.nn.tokens import OWN_CONTROL, ControlTokens, Template


@dataclass(frozen=True, kw_only=True)
class Description:
    """Each task subclasses this with plain values, such as its classes or its image size."""

    reading: dict[str, Any] = field(default_factory=dict, hash=False)
    """Records how the training tables were read, so that new ones are read alike."""

    @property
    def input_columns(self) -> list[str]:
        """Returns the input columns of training, which a table to predict on is expected to have too."""
        return []

    @property
    def identity(self) -> dict[str, Any]:
        """Returns the fields that affect how a run that starts from this model prepares its data."""
        return asdict(self)

    def inherited_options(self, options: Any) -> dict[str, Any]:
        """Returns the data settings that a run inherits when it starts from this model, given its `options` so far."""
        return {}


@dataclass(frozen=True, kw_only=True)
class TextDescription(Description):
    """Describes a model that has a tokenizer."""

    vocabulary_size: int
    max_length: int
    control: ControlTokens = OWN_CONTROL
    positions: int | None = None
    """The model can take this many tokens, if that is more than the `max_length` that it is meant to read."""

    @property
    def longest(self) -> int:
        return max(self.max_length, self.positions or 0)

    @property
    def template(self) -> Template:
        return self.control.template or self.own_template()

    def own_template(self) -> Template:
        """Returns the template to use when the tokenizer brings none."""
        control = self.control
        before, after = ((token,) * control.frame_documents for token in (control.start, control.end))
        return Template(before=before, after=after, between=(control.end,) * control.separators, second_segment=1)

    @property
    def room(self) -> int:
        """Returns how many tokens are left for the text once the template has added its own."""
        return self.max_length - self.template.added

    @property
    def identity(self) -> dict[str, Any]:
        return asdict(self.control)

    def inherited_options(self, options: Any) -> dict[str, Any]:
        own = {"tokens": "subwords", "vocabulary_size": None, "lowercase": False}
        return own | {"max_length": min(options.max_length, self.max_length)}


@dataclass(frozen=True, kw_only=True)
class WriterDescription(TextDescription):
    """Describes a model that generates tokens."""

    generation: Generation = NO_RULES

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | asdict(self.generation)


@dataclass(frozen=True)
class Preprocessing:
    """Holds the preprocessing of the model that a run starts from, since new data must be prepared the same way."""

    description: Any
    tokenizer: Tokenizer | None
    trained_on: Path | None = field(default=None, kw_only=True)
    """This file records what the model and its ancestors were trained on. A published model has none."""

    @property
    def identity(self) -> list[object]:
        record = self.trained_on and hashlib.sha256(self.trained_on.read_bytes()).hexdigest()
        return [self.description.identity, self.tokenizer and self.tokenizer.to_json(), record]


Described = TypeVar("Described", bound=Description)
