"""Seeding that leaves the process as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

LIGHTNING_SEED = "PL_GLOBAL_SEED"
"""The variable in which `lightning.seed_everything` keeps its seed."""


@contextmanager
def seeded_rng(seed: int) -> Iterator[None]:
    """torch's draws on the CPU come from this seed, and later ones are as if there had been none."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def seed_step(seed: int, device: torch.device) -> None:
    """Seeds a training step. The batch was drawn from `seed` itself, so the step takes the next one."""
    torch.default_generator.manual_seed(seed + 1)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed + 1)
