"""Builds the options of sbatch for a study's jobs. --slurm overrides SBATCH_* variables, which override defaults."""

import logging
import os
import re
from collections.abc import Sequence

from triptych.errors import InputError, listing, require

logger = logging.getLogger(__name__)

Options = dict[str, str | bool]

_DEFAULTS: Options = {"time": "04:00:00", "signal": "USR2@300", "requeue": True}
_VARIABLES = {"SBATCH_TIMELIMIT": "time", "SBATCH_MEM_PER_NODE": "mem"} | {
    f"SBATCH_{key.upper().replace('-', '_')}": key
    for key in (
        *("account", "partition", "qos", "reservation", "constraint", "wckey"),
        *("gres", "gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu"),
    )
}
"""Jobs are submitted without the command's SLURM variables, so these become options."""
_ALTERNATIVES = ("(no-)?requeue", "mem|mem-per-.*", "gres|gpus.*")
"""Each pattern matches options that set the same thing, so that giving one of them overrides the others."""
_REFUSED = dict.fromkeys(
    ("array", "chdir", "error", "job-name", "nodes", "ntasks", "tasks-per-node", "output", "wait", "wrap"),
    "the study sets up each run as a job of one task",
) | dict.fromkeys(
    ("test-only", "parsable", "quiet", "help", "usage", "version", "clusters"),
    "the study would have no job that it can follow",
)


def job_options(texts: Sequence[str]) -> Options:
    """Returns the options of sbatch, given the values of --slurm."""
    given = dict(map(_parse, texts))
    require(not {"requeue", "no-requeue"} <= given.keys(), "--slurm takes requeue or no-requeue, not both.")
    variables = {name: text for name, text in os.environ.items() if name.startswith("SBATCH_")}
    if ignored := sorted(variables.keys() - _VARIABLES.keys()):
        logger.warning(f"The jobs do not get {listing(ignored, 20)}. Give any option that they need with --slurm.")
    inherited: Options = {key: text for name, key in _VARIABLES.items() if (text := variables.get(name))}
    return _overridden(_overridden(_DEFAULTS, inherited), given)


def _overridden(earlier: Options, later: Options) -> Options:
    settled = [pattern for pattern in _ALTERNATIVES if any(re.fullmatch(pattern, key) for key in later)]
    return {key: earlier[key] for key in earlier if not any(re.fullmatch(pattern, key) for pattern in settled)} | later


def _parse(text: str) -> tuple[str, str | bool]:
    match = re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=(.+))?", text)
    if not match:
        raise InputError(f"--slurm takes a long option of sbatch, such as time=02:00:00 or exclusive, not {text!r}.")
    key, value = match[1].replace("_", "-"), match[2]
    reason = _REFUSED.get("ntasks" if key.startswith("ntasks") else key)
    require(not reason, f"--slurm cannot set {key}: {reason}.")
    # sbatch takes the start of a name, which would slip past these checks, or lose to a default.
    known = {*_REFUSED, *_DEFAULTS, *_VARIABLES.values(), "no-requeue"}
    longer = sorted(name for name in known if name.startswith(key))
    require(key in known or not longer, f"--slurm takes an option's full name, and {key} may be {listing(longer)}.")
    require(key != "signal" or re.fullmatch(r"USR2@\d+", value or ""), "--slurm signal must be USR2@SECONDS.")
    return key, value or True
