"""What a reader has used, ignored and skipped."""

from collections import Counter
from dataclasses import dataclass, field

from triptych.errors import InputError

_SHOWN = 5


@dataclass
class Report:
    """Records what a reader used, ignored and skipped, so that nothing happens to the data in silence."""

    skip_bad: bool = False
    columns: dict[str, list[str]] = field(default_factory=dict)
    """Maps each role, such as text or label, to the columns that were used for it."""
    ignored_columns: list[str] = field(default_factory=list)
    skipped: int = 0
    passed_over: set[str] = field(default_factory=set)
    """These files lie among the data, but were not read."""
    layout: dict[str, None] = field(default_factory=dict)
    """These phrases describe the layout that was detected. The dict serves as an ordered set."""
    _messages: list[str] = field(default_factory=list)
    _kinds: Counter[str] = field(default_factory=Counter)

    def warn(self, message: str, kind: str | None = None) -> None:
        """Adds a warning. Among those that share a `kind`, the first few are kept and the rest are counted."""
        if message in self._messages:
            return
        if kind:
            self._kinds[kind] += 1
        if not kind or self._kinds[kind] <= _SHOWN:
            self._messages.append(message)

    def bad(self, place: str, cause: str) -> None:
        """Reports an unusable example, which is an error unless data.skip_bad is set."""
        if not self.skip_bad:
            raise InputError(f"{place}: {cause}. Mend it, or skip such examples with --data.skip_bad true.")
        self.skipped += 1
        self.warn(f"Skipped {place}: {cause}.", kind="examples were skipped")

    def found(self, layout: str) -> None:
        self.layout[layout] = None

    def use_columns(self, columns: list[str], **roles: list[str]) -> None:
        used = {column for names in roles.values() for column in names}
        self.columns = self.columns or {role: names for role, names in roles.items() if names}
        self.ignored_columns += [name for name in columns if name not in used and name not in self.ignored_columns]

    @property
    def warnings(self) -> list[str]:
        more = [f"{count - _SHOWN:,} more {kind}." for kind, count in self._kinds.items() if count > _SHOWN]
        return self._messages + more
