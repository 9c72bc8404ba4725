"""What all the files of a data set are read with, and what happens where they leave a question open."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from triptych.errors import require

logger = logging.getLogger(__name__)


@dataclass
class Reading:
    encoding: str | None = None
    quoting: bool | None = None
    """What the user says of quotation marks."""
    settled: dict[str, Any] = field(default_factory=dict)
    """What training's first table showed, such as whether TSV is quoted. Later tables are read alike."""
    is_former: bool = False
    """Whether the data is read as for a run of format 2, which guessed where a new run stops."""
    prefix: str = "--data."
    """How the command spells its reading options."""
    note: Callable[[str], None] = logger.debug
    """Takes a phrase for the summary."""
    warn: Callable[[str], None] = logger.warning

    def settle(self, question: str, answer: Any) -> Any:
        """The first answer that was given. A former run read each table by itself."""
        return answer if self.is_former else self.settled.setdefault(question, answer)

    def unsettled(self, message: str) -> None:
        """Stops, since a guess could change what is learnt or scored. A former run goes on with its guess."""
        require(self.is_former, message)
        self.warn(f"{message} This run keeps the reading that it started with.")
