"""What the runs before this one were trained on, where their model folder does not record it."""

from pathlib import Path

from triptych._support.ownership import is_stored_run
from triptych.data.cache import cache_key, cached_folder
from triptych.data.trained_on import REFERENCE_FILE, TRAINED_ON_FILE, TrainedOn
from triptych.errors import InputError, require
from triptych.models.loading import open_model
from triptych.runs.own_data import OwnData, Parse
from triptych.storage.run_folder import RunFolder


def recovered_record(name: str, task: str, parse: Parse) -> Path | None:
    """Reads the data of the run `name` again, and that of its ancestors. None for a published model."""
    try:
        files = _records(name, task, parse)
    except InputError as error:
        raise InputError(
            f"What {name} was trained on is unknown, so it cannot be kept out of the test split. {error} "
            "Start from a run whose data is at hand or, if none of it is in the new data, set --data.allow_seen true."
        ) from error
    if not files:
        return None

    def join(folder: Path) -> None:
        TrainedOn(TrainedOn.read(file).marks for file in files).write(folder / TRAINED_ON_FILE)

    return cached_folder(cache_key("ancestors", files), join) / TRAINED_ON_FILE


def _records(name: str, task: str, parse: Parse) -> list[Path]:
    path = Path(name)
    if not path.is_absolute():  # A config holds a folder's whole path, so this is an id on the hub.
        return []
    require(path.is_dir(), f"An ancestor, {path}, is gone.")
    # Starting from a model has already asked for trust in its code.
    model = open_model(path, task, trust_code=True)
    if model.trained_on:
        return [model.trained_on]
    if model.is_published and not (path / REFERENCE_FILE).is_file():
        return []
    holders = [RunFolder(folder) for folder in (path, *path.parents[:2])]
    runs = [run for run in holders if is_stored_run(run.config) and path in (run.path, run.model, run.model / task)]
    require(runs, f"{path} comes with neither a record of that nor a run.")
    data = OwnData(runs[0], model.spec, model, parse)
    earlier = _records(data.pretrained, task, parse) if data.pretrained else []
    return [data.find("train").folder / TRAINED_ON_FILE, *earlier]
