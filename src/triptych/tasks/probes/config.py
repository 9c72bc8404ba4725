"""The settings of a probe's model and of its data. Importing them loads no Lightning."""

from dataclasses import dataclass

from triptych.data.options import DataOptions, option
from triptych.errors import require, require_range
from triptych.nn.config import TextModelConfig
from triptych.training.task_config import SmoothedConfig

MOST_EXAMPLES_IN_EPOCH = 2**26


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(SmoothedConfig, TextModelConfig):
    """A causal model of a probe, and its training."""

    label_smoothing: float = 0.0
    """Share of the answer's probability that is spread over all symbols."""


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(DataOptions):
    path: str = option("", "source")
    """probe:recall, probe:selective-copy, probe:parity or probe:permutation."""
    length: int = option(16, "preparation")
    """The longest training example: in pairs for recall, and otherwise in tokens."""
    symbols: int | None = option(None, "preparation")
    """How many different answers there are. Default: 64 for recall, 16 for copying, 2 for parity, 6 permutations."""
    swaps: bool = option(False, "preparation")
    """Let each move of probe:permutation swap at most two letters. Otherwise it may be any rearrangement."""
    held_out: int = option(256, "kept")
    """Examples of each trained length, in validation and again in the test. At twice the length, half as many."""
    batch_size: int = option(32, "batches")
    """Examples in a batch, over all devices together."""
    epoch_batches: int = option(100, "batches")
    """Batches that count as an epoch. No example is repeated on purpose."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "data.", "length", low=2, high=16_384)
        require_range(self, "data.", "symbols", low=2, high=65_536)
        require_range(self, "data.", "held_out", low=1, high=100_000)
        require_range(self, "data.", "batch_size", "epoch_batches", low=1)
        require(
            self.batch_size * self.epoch_batches <= MOST_EXAMPLES_IN_EPOCH,
            f"An epoch may have {MOST_EXAMPLES_IN_EPOCH:,} examples: lower data.epoch_batches, and train more epochs.",
        )
