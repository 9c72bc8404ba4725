"""An arm is one config with one variant, and a trial is one of its runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triptych.errors import InputError
from triptych.evaluation.scorer import Metric
from triptych.runs.config import Config
from triptych.runs.continuation import check_start
from triptych.storage.config_files import flatten, read_config
from triptych.storage.run_folder import RunFolder
from triptych.studies.variants import Variant


@dataclass(frozen=True)
class Trial:
    name: str
    seed: int
    folder: RunFolder
    settings: dict[str, Any]
    is_finished: bool
    fingerprint: dict[str, str]
    """Identifies the data as it was when the study was planned."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Arm:
    config_name: str
    """Names the task at this size."""
    task: str
    size: float | None
    variant: Variant
    config: Config
    folder: Path
    group: str
    """The runs get this group in wandb, unless the config names one."""
    compared: list[Metric]
    metrics: list[Metric]
    """Lists every metric that the arm's runs report."""
    tuned_by: Metric
    fingerprint: dict[str, str]
    scored_part: str
    """Identifies the examples that are scored under a limit on batches. It is empty if the whole split is scored."""
    parameters: int
    start_like: list[str] | None
    layers: frozenset[type]
    """Holds the classes that the arm's network is made of."""
    has_own_convolution: bool
    margins: dict[str, float] = field(default_factory=dict)
    is_judged: bool = True

    @property
    def name(self) -> str:
        return f"{self.config_name}, {self.variant.name}"

    def trial(self, number: int, rate: float | None = None, *, is_tested: bool = True) -> Trial:
        """Plans the run with the config's seed plus `number`, and refuses a folder that holds another run."""
        settings = self.config.settings
        seed, wandb, model = settings["seed_everything"] + number, settings["wandb"], settings["model"]
        at = "" if rate is None else f"lr={rate:g}"
        folder = RunFolder(self.folder / at / f"seed-{seed}")
        prefix = wandb["name"] or os.environ.get("WANDB_NAME") or self.config_name
        group = wandb["group"] or os.environ.get("WANDB_RUN_GROUP") or self.group
        # A run that has begun keeps its start, whichever variants are now listed before it.
        has_begun = folder.config.is_file() and (folder.last_checkpoint.exists() or folder.model.exists())
        start_like = flatten(read_config(folder.config)).get("model.start_like") if has_begun else self.start_like
        settings = settings | {
            "seed_everything": seed,
            "model": model | {"start_like": start_like, "optimizer": model["optimizer"] | self._rates(rate)},
            "trainer": settings["trainer"] | ({} if is_tested else {"limit_test_batches": 0}),
            "wandb": wandb | {"name": " ".join(filter(None, [prefix, self.variant.name, at, f"seed {seed}"]))},
        }
        settings["wandb"]["group"] = group
        with naming_variant_in_errors(self.config_name, self.variant):
            is_finished = check_start(folder, settings, self.fingerprint, processes=None).is_finished
        name = ", ".join(filter(None, [self.name, at, f"seed {seed}"]))
        return Trial(name, seed, folder, settings, is_finished, self.fingerprint)

    def _rates(self, rate: float | None) -> dict[str, float]:
        """Sets the learning rate. The rates of Muon and of pretrained weights keep their ratio to it."""
        optimizer = self.config.model.optimizer
        if rate is None:
            return {}
        pretrained = optimizer.pretrained_rate if self.config.settings["model"].get("pretrained") else None
        others = {"muon_lr": optimizer.muon_lr, "pretrained_lr": pretrained}
        return {"lr": rate} | {name: own * rate / optimizer.lr for name, own in others.items() if own}


@contextmanager
def naming_variant_in_errors(config_name: str, variant: Variant) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{config_name} with {variant.name}: {error}") from error
