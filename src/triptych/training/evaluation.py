from dataclasses import dataclass, field
from typing import Any

import numpy as np


def lower_is_better(metric: str) -> bool:
    return metric.endswith(("loss", "perplexity"))


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on a whole split."""

    metrics: dict[str, float]
    samples: list[dict[str, Any]]
    """A few examples, the same ones each time: `input` (text or a picture), `expected` and `predicted`."""
    signatures: dict[str, str] = field(default_factory=dict)
    confusion: tuple[np.ndarray, list[str]] | None = None
    temperature: float = 1.0
    parts: dict[str, "Evaluation"] = field(default_factory=dict)
    """In joint training, each task's own."""

    @property
    def by_task(self) -> dict[str, "Evaluation"]:
        """A joint run's parts, or itself under no name."""
        return self.parts or {"": self}

    def named(self, split: str) -> dict[str, float]:
        return {f"{split}/{name}": value for name, value in self.metrics.items()}

    def details(self, split: str) -> dict[str, Any]:
        """What results.json holds beside the metrics."""
        details: dict[str, Any] = {}
        if self.signatures:
            details["signatures"] = {f"{split}/{name}": text for name, text in self.signatures.items()}
        if self.confusion:
            details["confusion_matrix"] = {"labels": self.confusion[1], "counts": self.confusion[0].tolist()}
        return details
