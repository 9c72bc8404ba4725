"""A study's runs: every config, with every combination of the varied values, with every seed."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triptych.errors import InputError, require
from triptych.experiment.config import Config, parse_config
from triptych.experiment.continuation import check_start
from triptych.experiment.run import Run
from triptych.runs.folder import RunFolder

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Trial:
    config_name: str
    variant: str
    seed: int
    folder: RunFolder
    settings: dict[str, Any]
    metrics: list[str]
    """Those to compare, without their split."""
    is_finished: bool

    @property
    def name(self) -> str:
        return f"{self.config_name}, {self.variant}, seed {self.seed}"


def parse_variation(text: str) -> tuple[str, list[str]]:
    """KEY=a,b,c. A comma inside brackets belongs to its value."""
    key, _, listed = text.removeprefix("--").partition("=")
    values, depth = [""], 0
    for character in listed:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    key, values = key.strip(), [value.strip() for value in values]
    require(key and all(values), f"--vary takes KEY=a,b,c, not {text!r}.")
    require(len(set(values)) == len(values), f"--vary {text} repeats a value.")
    require(key not in ("seed_everything", "task"), f"--vary cannot take {key}: use --seeds, or several --config.")
    return key, values


def plan_study(
    configs: dict[str, dict[str, Any]],
    variations: Sequence[str],
    seeds: int,
    overrides: Sequence[str],
    folder: Path,
    metric: str | None = None,
    *,
    trust_code: bool = False,
) -> list[Trial]:
    """Checks every combination, and every run already in `folder`, before anything trains. Seeds vary slowest."""
    keys, choices = zip(*map(parse_variation, variations), strict=True)
    require(len(set(keys)) == len(keys), "--vary names a key twice: list all its values in one --vary.")
    require(seeds >= 1, "--seeds must be at least 1.")
    count = len(configs) * seeds * math.prod(map(len, choices))
    require(count <= MAX_RUNS, f"This study has {count:,} runs, past the limit of {MAX_RUNS:,}.")
    trials = []
    for (name, content), values in itertools.product(configs.items(), itertools.product(*choices)):
        variant = ", ".join(f"{_short(key, keys)}={value}" for key, value in zip(keys, values, strict=True))
        try:
            flags = [*overrides, *(f"--{key}={value}" for key, value in zip(keys, values, strict=True))]
            config = parse_config([content], flags, trust_code=trust_code)
            trials += _trials(config, name, variant, seeds, folder, metric)
        except InputError as error:
            raise InputError(f"{name} with {variant}: {error}") from error
    return [trial for turn in range(seeds) for trial in trials[turn::seeds]]


def _trials(config: Config, name: str, variant: str, seeds: int, study: Path, metric: str | None) -> list[Trial]:
    run = Run(config)
    run.check()
    names = run.task.metric_names
    require(metric is None or metric in names, f"--metric must be one of {', '.join(names)}.")
    members = getattr(run.task, "members", {})
    metrics = [metric] if metric else [f"{task}/{m.metric_names[0]}" for task, m in members.items()] or [run.monitored]
    trials = []
    for seed in range(first := config.settings["seed_everything"], first + seeds):
        folder = RunFolder(study / name / _folder_name(variant) / f"seed-{seed}")
        wandb = config.settings["wandb"] | {"name": f"{name} {variant} seed {seed}"}
        settings = config.settings | {
            "seed_everything": seed,
            "wandb": wandb | {"group": wandb["group"] or study.resolve().name},
        }
        start = check_start(folder, settings, run.task.data.summary["fingerprint"], processes=None)
        trials.append(Trial(name, variant, seed, folder, settings, metrics, start.is_finished))
    return trials


def _short(key: str, keys: Sequence[str]) -> str:
    last = key.rpartition(".")[2]
    return last if [other.rpartition(".")[2] for other in keys].count(last) == 1 else key


def _folder_name(variant: str) -> str:
    """The variant itself if every file system takes it, and otherwise a readable part of it with a hash."""
    name = variant.replace(", ", ",")
    if re.fullmatch(r"[a-z0-9_=,.+-]{1,100}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_=,.+-]+', '-', name)[-60:]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
