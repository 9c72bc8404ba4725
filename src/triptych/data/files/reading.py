"""Holds the settings that all the files of a data set are read with, and handles ambiguous files."""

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
    """The user's choice of whether quotation marks are quoting. With None, it is detected."""
    settled: dict[str, Any] = field(default_factory=dict)
    """Remembers what the first table showed, such as whether TSV is quoted, so that later tables are read alike."""
    is_former: bool = False
    """If true, the data is read as for a run of format 2, which guessed where a new run stops with an error."""
    prefix: str = "--data."
    """Messages put this before the name of a reading option."""
    note: Callable[[str], None] = logger.debug
    """Takes a phrase for the summary."""
    warn: Callable[[str], None] = logger.warning

    def settle(self, question: str, answer: Any) -> Any:
        """Records an answer, and returns the first one given. A run of format 2 reads each table by itself."""
        return answer if self.is_former else self.settled.setdefault(question, answer)

    def unsettled(self, message: str) -> None:
        """Refuses an ambiguous file, since a guess could change what is learnt or scored. A run of format 2 warns."""
        require(self.is_former, message)
        self.warn(f"{message} This run keeps the reading that it started with.")
