"""The form of a rule that says when a setting has no effect."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from triptych.data.files.kinds import BINARY_TABLES, suffix_of
from triptych.training.run_length import limited_batches


@dataclass(frozen=True)
class Facts:
    """What a rule may ask about. `data` and the keys are those of the setting's own task."""

    settings: dict[str, Any]
    data: Any
    flagged: frozenset[str] = frozenset()

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    @property
    def carved(self) -> list[str]:
        return self.data.summary["carved"]

    @property
    def parts(self) -> Iterable[Sequence[object]]:
        """Gives the files or tables of each split. Generated data has none."""
        return self.data.reader().source.parts.values()

    @property
    def suffixes(self) -> set[str]:
        return {suffix_of(file) for file in self.data.reader().source.files()}

    @property
    def reads_text(self) -> bool:
        holds_text = hasattr(self.data.description, "vocabulary_size") or self.data.summary["columns"]
        return bool(holds_text and self.suffixes - BINARY_TABLES)

    def is_cut_short(self, limit: str, by: str) -> bool:
        """Tells whether the flag `limit` asks for a longer run than `by` allows, unless `by` is a flag too."""
        share = self["trainer.overfit_batches"] or self["trainer.limit_train_batches"] or 1.0
        per_epoch = math.ceil(limited_batches(len(self.data.plan), share) / self["trainer.accumulate_grad_batches"])
        steps = {"max_steps": self["trainer.max_steps"], "max_epochs": per_epoch * (self["trainer.max_epochs"] or 0)}
        is_only_flag = f"trainer.{limit}" in self.flagged and f"trainer.{by}" not in self.flagged
        return is_only_flag and 0 < steps[by] < steps[limit]

    def is_capped(self, split: str) -> bool:
        rows = sum(self.data.summary["splits"][name] for name in ("train", *self.carved))
        return self[f"data.{split}_fraction"] * rows > self["data.max_held_out"]


class Rule(NamedTuple):
    keys: str
    """This pattern matches the settings that have no effect while `holds` is true."""
    holds: Callable[[Facts], object]
    reason: str
    refuses: bool = False
    """A flag is refused if it asks for another model or recipe than it gets. If the result is right, it only warns."""


def needs(keys: str, other: str, value: str | None = None, *, hint: str = "") -> Rule:
    """Makes a rule for settings that act only if `other` has this `value` or, without one, is set at all."""
    reason = f"it needs --{other} {value or ''}".rstrip() + hint
    return Rule(keys, lambda f: f[other] != value if value else not f.settings.get(other), reason, refuses=True)


def replaced_by_own_loss(keys: str) -> Rule:
    return Rule(keys, lambda f: f["model.loss.source"], "model.loss replaces it", refuses=True)
