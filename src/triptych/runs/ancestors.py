"""What the runs before this one were trained on, where their model folder does not record it."""

from dataclasses import replace
from pathlib import Path

from triptych._support.ownership import is_stored_run
from triptych.data.cache import cache_key, cached_folder
from triptych.data.trained_on import REFERENCE_FILE, TRAINED_ON_FILE, TrainedOn
from triptych.errors import InputError, require
from triptych.models.loading import open_model
from triptych.runs.own_data import OwnData
from triptych.storage.model_folder import StoredModel
from triptych.storage.run_folder import RunFolder


def with_record(name: str, model: StoredModel) -> StoredModel:
    """Adds to the model `name` the record of what it was trained on, by reading its data and its ancestors' again."""
    if model.trained_on:
        return model
    try:
        files = _records(name, model)
    except InputError as error:
        raise InputError(
            f"What {name} was trained on is unknown, so it cannot be kept out of the test split. {error} "
            "Start from a run whose data is at hand or, if none of it is in the new data, set --data.allow_seen true."
        ) from error

    def join(folder: Path) -> None:
        TrainedOn(TrainedOn.read(file).marks for file in files).write(folder / TRAINED_ON_FILE)

    record = cached_folder(cache_key("ancestors", files), join) / TRAINED_ON_FILE if files else None
    return replace(model, trained_on=record)


def _records(name: str, model: StoredModel) -> list[Path]:
    path, task = Path(name), model.spec.name
    if model.trained_on:
        return [model.trained_on]
    if not path.is_absolute() or (model.is_published and not (path / REFERENCE_FILE).is_file()):
        return []
    holders = [RunFolder(folder) for folder in (path, *path.parents[:2])]
    runs = [run for run in holders if is_stored_run(run.config) and path in (run.path, run.model, run.model / task)]
    require(runs, f"{path} comes with neither a record of that nor a run.")
    data, earlier = OwnData(runs[0], model.spec, model), []
    if data.pretrained and Path(data.pretrained).is_absolute():  # Any other name is an id on the hub.
        require(Path(data.pretrained).is_dir(), f"An ancestor, {data.pretrained}, is gone.")
        # Starting from a model has already asked for trust in its code.
        earlier = _records(data.pretrained, open_model(data.pretrained, task, trust_code=True))
    return [data.find("train").folder / TRAINED_ON_FILE, *earlier]
