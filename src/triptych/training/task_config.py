"""The `model` section of a config: how a task's network is trained. Importing it loads no Lightning."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from triptych._support.plugins import Plugin
from triptych._support.sections import Section
from triptych.errors import require, require_range
from triptych.nn.config import ModelConfig

NO_SMOOTHING = {"label_smoothing": 0.0}
_WithArguments = dict[str, dict[str, Any] | None]
AddedMetrics = list[str | _WithArguments] | _WithArguments | str | None
"""A config names torchmetrics classes, each alone or with its arguments."""
Target = Literal["query", "key", "value", "output", "feedforward"]
_HIGHEST_PRETRAINED_RATE = 1e-4


def metrics_by_name(chosen: AddedMetrics) -> dict[str, dict[str, Any]]:
    """Gives the arguments of each class, from any form of `model.metrics`."""
    found = {}
    for entry in chosen if isinstance(chosen, list | tuple) else [chosen or {}]:
        for name, arguments in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            require(
                str(name).isidentifier() and isinstance(arguments, dict | None),
                f"model.metrics cannot hold {entry}: it takes classes and their arguments by name, as in "
                "[AUROC, {CohenKappa: {weights: quadratic}}].",
            )
            require(name not in found, f"model.metrics names {name} twice.")
            found[name] = dict(arguments or {})
    return found


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    """Train adapters, and leave the weights of model.pretrained as they are."""

    rank: int | None = None
    """The rank of each adapter, such as 8. Default: no LoRA."""
    alpha: float | None = None
    """An adapter's output is multiplied by alpha / rank. Default: twice the rank."""
    dropout: float = 0.0
    """The dropout on each adapter's input."""
    targets: list[Target] | None = None
    """Some of attention's four projections, and both feed-forward matrices. Default: every linear layer of a block."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.lora.", "rank", low=1, high=4096)
        require_range(self, "model.lora.", "alpha", low=1e-6, high=1e6)
        require_range(self, "model.lora.", "dropout", low=0, high=0.99)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Plugin):
    """The optimiser and its schedule. A `source`, such as torch.optim.SGD, takes the place of `name`."""

    name: Literal["adamw", "muon"] = "adamw"
    """muon trains the blocks' matrices and a stem's inner convolutions with Muon, and the rest with AdamW."""
    muon_lr: float | None = None
    """Peak learning rate of Muon. Default: lr. Pretrained weights follow pretrained_lr instead."""
    lr: float = 1e-3
    """Peak learning rate."""
    pretrained_lr: float | None = None
    """Peak learning rate of weights from model.pretrained. New ones keep lr. Default: lr, but at most 1e-4."""
    layer_decay: float = 1.0
    """Each block learns at this share of the rate of the one above it, and the embeddings at this share again."""
    weight_decay: float = 0.05
    """Applies to the weights of linear, convolution and embedding layers, never to norms or biases."""
    betas: tuple[float, float] = (0.9, 0.98)
    epsilon: float = 1e-8
    """AdamW moves a weight less once its gradient is below this."""
    schedule: Literal["cosine", "inverse_sqrt", "wsd", "constant"] = "cosine"
    """What the rate does after warm-up. wsd holds it, and then lets it fall linearly."""
    decay: float = 0.3
    """The share of all steps over which wsd falls."""
    warmup: float = 0.05
    """Below 1, a share of all steps; from 1, a number of steps."""
    average_decay: float | None = None
    """Keep a moving average of the weights with this decay, such as 0.999, and evaluate and save that."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.optimizer.", "lr", "muon_lr", "pretrained_lr", "weight_decay", "warmup", low=0)
        require_range(self, "model.optimizer.", "average_decay", "decay", "layer_decay", low=0, high=1)
        for name in ("muon_lr", "pretrained_lr"):
            require(getattr(self, name) is None or self.lr, f"model.optimizer.{name} needs an lr above 0.")
        require(self.epsilon > 0, "model.optimizer.epsilon must be above 0.")
        require(all(0 <= beta < 1 for beta in self.betas), "model.optimizer.betas must be from 0 to below 1.")

    @property
    def pretrained_rate(self) -> float:
        return min(self.lr, _HIGHEST_PRETRAINED_RATE) if self.pretrained_lr is None else self.pretrained_lr

    def require_length(self, total_steps: float) -> None:
        require(
            math.isfinite(total_steps) or not (self.schedule in ("cosine", "wsd") or 0 < self.warmup < 1),
            "The schedule needs the run's length: set --trainer.max_epochs, or use --model.optimizer.schedule "
            "inverse_sqrt with --model.optimizer.warmup in steps.",
        )


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Section):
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
    teacher: str | None = None
    """Learn from this model's outputs: an earlier run, or a Hugging Face id or folder."""
    teacher_weight: float = 1.0
    """The teacher's share of the loss. The labels have the rest."""
    teacher_temperature: float = 1.0
    """Both models' logits are divided by this, so that above 1 unlikely answers count for more."""
    teacher_target: Literal["outputs", "features", "layers"] = "outputs"
    """features: the vector that a classifier's head reads. layers: each trained mixer, on the teacher's inputs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "teacher_weight", low=1e-6, high=1)
        require_range(self, "model.", "teacher_temperature", low=0.01, high=100)
        require(not (self.teacher and self.loss.source), "model.teacher and model.loss.source both set the loss.")


@dataclass(frozen=True, kw_only=True)
class SmoothedConfig(TaskConfig):
    label_smoothing: float = 0.1
    """Share of the target's probability that is spread over all classes or tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "label_smoothing", low=0, high=1)
