"""Seeds torch's random number generators for a block of code or for a training step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

LIGHTNING_SEED = "PL_GLOBAL_SEED"
"""`lightning.seed_everything` keeps its seed in this environment variable."""


def lightning_seed() -> int | None:
    """Returns the seed of an earlier `lightning.seed_everything`, if there was one."""
    return int(os.environ[LIGHTNING_SEED]) if LIGHTNING_SEED in os.environ else None


@contextmanager
def seeded_rng(seed: int) -> Iterator[None]:
    """Seeds torch's CPU generator within the block, and restores its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def seed_step(seed: int, device: torch.device) -> None:
    """Seeds a training step. The batch was drawn from `seed` itself, so the step takes the next one."""
    torch.default_generator.manual_seed(seed + 1)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed + 1)
