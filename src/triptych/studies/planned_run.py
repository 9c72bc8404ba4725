"""What an executor needs to know of a run."""

from typing import Any, Protocol

from triptych.storage.run_folder import RunFolder


class PlannedRun(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def folder(self) -> RunFolder: ...
    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def is_finished(self) -> bool: ...
