"""What torch.compile gains in training, for Triptych and for the peer. All four are bare loops in one process."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.speed import training, training_peers
from benchmarks.speed.job import WARM_UP, Job, in_turn
from benchmarks.speed.machine import timed


def measure(job: Job) -> dict[str, Any]:
    """Each loop first passes over the batches untimed, so that no round pays for the graph of a new shape."""
    batches = torch.load(job.folder / "planned.pt")[: 1 + max(WARM_UP, job.steps // 3)]
    loops = {
        "triptych": training.bare(job),
        "triptych, compiled": training.bare(replace(job, changes=[*job.changes, "--model.compile=true"])),
        "peer": training_peers.tuned(job, **job.best),
        "peer, compiled": training_peers.tuned(job, **job.best, compiled=True),
    }
    first = {name: timed(job.device, partial(loop, batches, 1))[1] for name, loop in loops.items()}
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in loops}
    for _, name in in_turn(list(loops), job.rounds):
        runs[name].append(loops[name](batches, 1))
    return {"runs": runs, "first_pass": first}
