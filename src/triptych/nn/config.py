"""Defines the settings that the config of every model holds."""

from dataclasses import dataclass, field

from triptych._support.plugins import Plugin
from triptych._support.sections import Section
from triptych.core import CoreConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """Holds what is needed to build a saved model again. A task's own config adds to it."""

    core: CoreConfig = field(default_factory=CoreConfig)
    network: Plugin = field(default_factory=Plugin)


@dataclass(frozen=True, kw_only=True)
class TextModelConfig(ModelConfig):
    scale_embeddings: bool = True
    """Multiply token vectors by √width before positions are added."""
    embedding_norm: bool = False
    """Normalise that sum, as BERT does."""
