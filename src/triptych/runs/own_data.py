"""Finding the data that a stored run was trained on, wherever it is now."""

import logging
from collections.abc import Sequence
from typing import Any, cast

from triptych.data.description import Preprocessing
from triptych.data.module import DataModule
from triptych.data.trained_on import TRAINED_ON_FILE
from triptych.errors import InputError, require
from triptych.registry import TaskSpec
from triptych.runs.checkpoints import read_checkpoint
from triptych.runs.parser import parse_sections
from triptych.storage.config_files import data_places, read_config
from triptych.storage.run_folder import RunFolder
from triptych.storage.upgrade import upgrade_data_section

logger = logging.getLogger(__name__)


class OwnData:
    """What a run's config says of one task's data. No class that the config names is imported."""

    def __init__(self, folder: RunFolder, spec: TaskSpec, model: Preprocessing) -> None:
        self.folder, self.spec = folder, spec
        stored = read_config(folder.config) if folder.config.is_file() else {}
        self.model_settings: dict[str, Any] = stored.get("model", {})
        self.pretrained: str | None = self.model_settings.get("pretrained")
        data = stored.get("data", {})
        data = data.get(spec.name, {}) if "tasks" in data else data
        self.settings: dict[str, Any] = data and upgrade_data_section(data, spec.options_type)
        """The `data` section, which is empty if the folder is no run."""
        record = folder.origin / TRAINED_ON_FILE
        inherited = Preprocessing(model.description, model.tokenizer, trained_on=record if record.is_file() else None)
        self._inherited = inherited if self.pretrained else None

    def options(self, section: dict[str, Any], flags: Sequence[str] = ()) -> Any:
        """Parses a `data` section of this task."""
        return parse_sections([self.spec.stored | {"data": section}], flags)["data"]

    def build(self, options: Any) -> DataModule[Any, Any]:
        """Builds a DataModule that prepares its examples as the run did."""
        return cast(DataModule[Any, Any], self.spec.build_data(options, inherited=self._inherited))

    def find(self, *splits: str) -> DataModule[Any, Any]:
        """Gives the run's data, if these splits of it are unchanged."""
        require(self.settings, f"{self.folder.path} is not a run, so it comes without its training data.")
        then, errors = self._fingerprint(), []
        for path in data_places(self.settings["path"], self.folder.path):
            try:
                data = self.build(self.options(self.settings | {"path": path}))
                now = data.summary["fingerprint"]
            except InputError as error:
                errors.append(f"The run's own data cannot be read. {error}")
                continue
            if not (changed := [split for split in splits if now[split] != then.get(split, now[split])]):
                if path != self.settings["path"]:
                    logger.info(f"The run's data has moved from {self.settings['path']} to {path}.")
                return data
            errors.append(f"{path} has changed since the run, so its {changed[-1]} split is no longer the same.")
        raise InputError(errors[0])

    def _fingerprint(self) -> dict[str, str]:
        """Gives that of the data as the run saw it. An unfinished run has it in its checkpoint."""
        task, folder = self.spec.name, self.folder
        if (results := folder.read_results(task)) or not folder.last_checkpoint.is_file():
            return results.get("data", {}).get("fingerprint", {})
        saved = read_checkpoint(folder.last_checkpoint, lazily=True)["triptych"]["fingerprint"]
        return {name.removeprefix(f"{task} "): value for name, value in saved.items()}
