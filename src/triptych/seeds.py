"""Seeding that leaves the process as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

LIGHTNING_SEED = "PL_GLOBAL_SEED"
"""The variable in which `lightning.seed_everything` keeps its seed."""


@contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """torch's draws on the CPU come from this seed, and later ones are as if there had been none."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
