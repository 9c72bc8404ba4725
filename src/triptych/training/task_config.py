"""The `model` section of a config: how a task's network is trained."""

from dataclasses import dataclass, field
from typing import Literal

from triptych._support.plugins import Plugin
from triptych.errors import require_range
from triptych.nn.config import ModelConfig
from triptych.training.lora import LoraConfig
from triptych.training.optimizer import OptimizerConfig

NO_SMOOTHING = {"label_smoothing": 0.0}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory, more time."""
    compile: bool = False
    """Train through torch.compile. It is meant for GPUs and long runs."""
    tf32: bool = True
    """On CUDA, use TensorFloat-32 for the fp32 matrix products and convolutions of training steps."""
    fsdp_reduce_once: bool = True
    """Under FSDP2, hold whole gradients until a step's last accumulated batch: less traffic, more memory."""
    start_like: list[str] | None = None
    """Variants whose starting weights this run shares, each as JSON of the settings that differ. `ablate` sets it."""
    split_batches: bool | None = None
    """On one CPU process, take a large batch in parts, to save memory. Default: unless a loss may need it whole."""


@dataclass(frozen=True, kw_only=True)
class TaskConfig(TrainingConfig, ModelConfig):
    """The settings that every single task has."""

    loss: Plugin = field(default_factory=Plugin)
    pretrained: str | None = None
    """Start from these weights: a Hugging Face id or folder, or an earlier run. It decides the architecture."""
    frozen_layers: int | Literal["all"] | None = None
    """Keep the pretrained embeddings and this many lowest blocks as they are. With all, only what is new trains."""
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True, kw_only=True)
class SmoothedConfig(TaskConfig):
    label_smoothing: float = 0.1
    """Share of the target's probability that is spread over all classes or tokens."""

    def __post_init__(self) -> None:
        require_range(self, "model.", "label_smoothing", low=0, high=1)
        getattr(super(), "__post_init__", lambda: None)()  # That of a model's config, which comes after this class.
