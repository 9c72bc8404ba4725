"""The `data` section of a config."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from triptych._support.sections import Section
from triptych.errors import require, require_range

MAX_LENGTH = 1_000_000
USUAL_FRACTION = 0.1


Role = Literal["batches", "preparation", "model", "source", "table", "column", "draw", "kept", "label"]


def option(default: Any, *roles: Role) -> Any:
    """Declares a field of the `data` section with its roles. A plain field says how to read examples, and is `kept`.

    - `batches`: it acts on training batches only, so changing it keeps the cache.
    - `preparation`: it acts on how training data is prepared. `evaluate` refuses these two.
    - `model`: it changes how a trained model reads, so `evaluate` takes it on any data.
    - `source`, `table`, `draw`: it says where new data is, how its table is laid out, or which of it to take.
    - `column`: new data has the column of training, or an obvious one of its own.
    - `kept`: new data is read with the run's value.
    - `label`: it says how the data's own labels are read.
    """
    return field(default=default, metadata={"roles": roles})


def having_role(options: Any, *roles: Role) -> set[str]:
    return {f.name for f in fields(options) if set(roles) & set(f.metadata.get("roles", ["kept"]))}


def labeller_of(options: Any) -> dict[str, str]:
    """Gives what a record of scores adds if a model has supplied the labels."""
    return {"labelled_by": name} if (name := getattr(options, "labelled_by", None)) else {}


@dataclass(frozen=True, kw_only=True)
class DataOptions(Section):
    path: str = option("", "source")
    """A file, a folder, a Hugging Face Hub id, or sample:NAME."""
    subset: str | None = option(None, "source")
    """The configuration of a hub data set, such as de-en."""
    test_split: str | None = option(None, "source")
    """The split of a hub data set to test on, such as validation_matched. Default: the one named test."""
    encoding: str | None = option(None, "source")
    """Encoding of text files. Default: UTF-8, UTF-16 or Windows-1252, whichever they are."""
    quoting: bool | None = option(None, "table")
    """Whether quotation marks around a cell of CSV or TSV are quoting, and not text. Default: as the data shows."""
    sheet: str | None = option(None, "table")
    """The sheet of a workbook. Default: those named for splits, or the one with the expected columns."""
    detect_layout: bool = option(True, "source")
    """Look inside a folder's only folder, and recognise sheets that are splits, text pairs and source code."""
    rules: Literal[2, 3] = option(3, "kept")
    """The stored format whose rules read and split the data. An older run keeps 2, and so its examples."""
    skip_bad: bool = option(False, "source")
    """Skip and count examples that cannot be used, instead of stopping at the first."""
    group_column: bool | str | None = option(None, "table", "kept")
    """Rows that share its value stay in one split; false for none. Default: columns such as patient_id."""
    split_column: bool | str | None = option(None, "table")
    """The column that marks each row's split; false for none. Default: one that plainly does, such as is_valid."""
    allow_seen: bool = option(False, "preparation")
    """Validate and test also on examples that model.pretrained, a run before it or model.teacher was trained on."""
    validation_fraction: float = option(USUAL_FRACTION, "preparation")
    """Share carved from train for validation, if the data has no such split."""
    test_fraction: float = option(USUAL_FRACTION, "preparation")
    """Share carved from train for testing, if the data has no such split."""
    max_held_out: int = option(5000, "preparation")
    """About the most examples in a carved split."""
    max_train: int | None = option(None, "draw")
    """Use at most this many examples for train and a carved validation split, drawn in each class's share."""
    max_test: int | None = option(None, "draw")
    """The same for the data's own test split."""
    split_seed: int = option(0, "draw")
    """Seed of those draws and of the carved splits, apart from the run's, so that seeds share their examples."""
    num_workers: int | None = option(None, "batches")
    """Processes that load training batches, for each device. Default: chosen from the device and the data."""

    def carves_validation(self, examples: int) -> bool:
        """Tells whether this many training examples can spare some for validation."""
        return True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "validation_fraction", "test_fraction", low=0.0001, high=0.45)
        require_range(self, "data.", "max_held_out", "max_train", "max_test", low=1)
        require_range(self, "data.", "num_workers", "split_seed", low=0)
        for name in ("group_column", "split_column"):
            require(getattr(self, name) is not True, f"data.{name} takes the name of a column, or false.")
