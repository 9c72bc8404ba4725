"""How many batches and steps a Trainer's limits leave."""

import math

import numpy as np
from lightning import Trainer


def limited_batches(planned: int, limit: float) -> int:
    """Applies a limit as Lightning does: an integer counts batches, and a float is their share."""
    return min(planned, limit) if isinstance(limit, int) else int(planned * limit)


def total_steps(trainer: Trainer, batches: float) -> float:
    """Counts a run's optimiser steps, given the batches of an epoch. It is infinite if only time ends the run."""
    # Reading `estimated_stepping_batches` would start the loader before a resumed run knows its place.
    epochs = trainer.max_epochs if trainer.max_epochs not in (None, -1) else math.inf
    by_epochs = float(np.ceil(batches / trainer.accumulate_grad_batches)) * (epochs or math.inf)
    return min(by_epochs, trainer.max_steps if trainer.max_steps != -1 else math.inf)
