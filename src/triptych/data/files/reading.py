"""What all the files of a data set are read with, and what happens where they leave a question open."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from triptych.errors import require

logger = logging.getLogger(__name__)

Warn = Callable[[str], None]


@dataclass
class Reading:
    encoding: str | None = None
    quoting: bool | None = None
    """What the user says of quotation marks."""
    quoted: bool | None = None
    """What the first TSV file showed of them. It holds for a file that shows nothing."""
    is_former: bool = False
    """Whether the data is read as for a run of format 2, which guessed where a new run stops."""
    prefix: str = "--data."
    """How the command spells its reading options."""
    note: Warn = logger.debug
    """Takes a phrase for the summary."""
    warn: Warn = logger.warning

    def unsettled(self, message: str) -> None:
        """Stops, since a guess could change what is learnt or scored. A former run goes on with its guess."""
        require(self.is_former, message)
        self.warn(f"{message} This run keeps the reading that it started with.")
