from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WARM_UP = 5
"""Training steps that are not timed."""


@dataclass
class Job:
    """What a worker is told."""

    name: str
    work: str
    data: str | None
    device: str
    steps: int
    best: dict[str, Any] = field(default_factory=dict)
    """The peer's fastest settings."""
    changes: list[str] = field(default_factory=list)
    """Flags that change the benchmark's config."""
    rounds: int = 1

    @property
    def folder(self) -> Path:
        return Path(self.work)

    @property
    def config(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.yaml")

    @property
    def flags(self) -> list[str]:
        return ["--trainer.accelerator", self.device, *(["--data.path", self.data] if self.data else []), *self.changes]


def in_turn(contenders: list[str], rounds: int) -> Iterator[tuple[int, str]]:
    """With the round's number. Every other round is reversed, so that a drift in the machine's speed favours no one."""
    for number in range(1, rounds + 1):
        yield from ((number, contender) for contender in contenders[:: 1 if number % 2 else -1])


def measurement(units: float, flops: float, seconds: float, **more: Any) -> dict[str, Any]:
    return {"units": units, "flops": flops, "seconds": seconds, **more}
