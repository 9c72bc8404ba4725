"""One training step, from a batch to new weights, in the order that it happens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from triptych.core import Mixer
from triptych.core.auxiliary import Auxiliary, collect_auxiliary
from triptych.data.loader import Batch
from triptych.errors import InputError, require
from triptych.private_api import lerp_all, logging_interval
from triptych.training.acceleration import gather
from triptych.training.optimizer import OptimizerConfig, build_optimizer, learning_rate
from triptych.training.ranks import gather_lists
from triptych.training.trainer import total_steps

_TOKENS_FOR_A_THREAD = 1024
"""With fewer tokens in a micro-batch, matrix products lose speed."""
_LOGGED = ("loss", "learning_rate", "gradient_norm")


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


class TrainingStep(LightningModule):
    """How every task trains. `TaskModule` adds building the network, and scoring it."""

    config: TrainingConfig
    network: nn.Module
    batch_keys: ClassVar[tuple[str, ...]] = ("inputs", "targets")
    """The tensors of a training batch. A DataLoader of your own gives them as a dict, or as a tuple in this order."""
    causal_key: ClassVar[str | None] = None
    """That of the token ids which must not see later ones, if any. A run tests `causal_outputs` for leaks."""

    def __init__(self) -> None:
        super().__init__()
        self.average: nn.Module | None = None
        """A moving average of the network's weights, if the config asks for one."""
        self.loss_function: nn.Module | None = None
        """The user's, from `model.loss`."""
        self.is_pretrained = False
        self.new_parts: list[str] = []
        """Patterns for the weights that `model.core` brings into a pretrained model."""
        self.logs_itself = True
        """False in `triptych train`, whose Monitor sends the same numbers to the loggers under exact step numbers."""
        self.has_listeners = True
        """Whether a user's code may read each step's numbers from Lightning. Handing them over takes a millisecond."""
        self.scalars: dict[str, Tensor] = {}
        """The means of a recent optimiser step: its loss, and whatever modules have logged."""
        self._sums: dict[str, Tensor] = {}
        self._gradient_norm = torch.zeros(())
        self._splits_batches: bool | None = None
        self._has_early_gradients = False

    # What a task says about its batches.

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.network(*inputs, **options)

    def summed_loss(self, batch: Batch) -> Tensor:
        """Summed, not averaged: only the batch plan knows how many terms the whole optimiser step has."""
        raise NotImplementedError

    def loss_terms(self, batch: Batch) -> Tensor | int:
        """How many terms that sum has: one an example, unless the task's plan counts tokens."""
        return len(batch[self.batch_keys[0]])

    def outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What a loss from `model.loss` is called with."""
        return self(batch["inputs"]), batch["targets"]

    def causal_outputs(self, network: nn.Module, batch: Batch) -> Tensor:
        """(batch, tokens, ...), with one output for each token of `causal_key`."""
        return network(*(batch[key] for key in self.batch_keys[:-1]))

    def tokens_in(self, batch: Batch) -> int:
        """How many the core reads for a training batch, padding included."""
        return max(batch[key].numel() for key in self.batch_keys)

    def as_batch(self, batch: Batch | Sequence[Tensor]) -> Batch:
        return batch if isinstance(batch, dict) else dict(zip(self.batch_keys, batch, strict=True))

    def batch_loss(self, batch: Batch) -> Tensor:
        """The task's summed loss, or the user's in its place."""
        if self.loss_function is None:
            return self.summed_loss(batch)
        return self.loss_function(*self.outputs_and_targets(batch)).mean() * self.loss_terms(batch)

    # The step.

    def training_step(self, batch: Batch | Sequence[Tensor], batch_idx: int) -> Tensor:
        batch, accumulate = self.as_batch(batch), self.trainer.accumulate_grad_batches
        # Lightning averages over ranks and accumulated batches. The plan's scale weighs them by their sizes instead.
        shards = self.trainer.world_size * accumulate
        scale = batch["scale"] * (batch["shards"] / shards) if "scale" in batch else 1 / self.loss_terms(batch) / shards
        *earlier, last = self._micro_batches(batch)
        if "seed" in batch:  # It depends on batch and rank, so resuming needs no random state.
            torch.default_generator.manual_seed(batch["seed"] + 1)
            if self.device.type != "cpu":
                torch.get_device_module(self.device).manual_seed(batch["seed"] + 1)
        self._has_early_gradients = bool(earlier)
        if earlier and batch_idx % accumulate == 0:
            self.trainer.optimizers[0].zero_grad()
        done: Tensor | float = 0.0
        for micro_batch in earlier:
            loss = self._scaled_loss(micro_batch, scale)
            with torch.autocast("cpu", enabled=False), collect_auxiliary():  # What is recomputed does not count again.
                loss.backward()
            done = done + loss.detach()
        return (done + self._scaled_loss(last, scale)) * shards

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """A large batch on a CPU takes about as long in parts, and memory stops growing with it."""
        strategy = self.trainer.strategy
        # A GPU wants the whole batch, and ranks that exchange gradients expect one backward pass.
        if not isinstance(strategy, SingleDeviceStrategy) or strategy.root_device.type != "cpu":
            return [batch]
        micro_batches = split_batch(batch, self.tokens_in(batch))
        if len(micro_batches) > 1 and self._splits_batches is None:
            chosen = self.config.split_batches
            self._splits_batches = self._is_sum_over_examples(micro_batches[0]) if chosen is None else chosen
        return micro_batches if self._splits_batches else [batch]

    def _is_sum_over_examples(self, batch: Batch) -> bool:
        """It is known only of Triptych's own code, and of mixers and their steps, whose checks cover it."""
        steps = {part for layer in self.modules() if isinstance(layer, Mixer) for part in layer.modules()}
        steps = {part for part in steps if not type(part).__module__.startswith("triptych.")}
        is_own = all(type(part).__module__.startswith(("triptych.", "torch.nn.")) for part in {*self.modules()} - steps)
        has_statistics = any(hasattr(part, "running_mean") for part in self.modules())
        if not is_own or has_statistics or self.loss_function is not None or any([*step.buffers()] for step in steps):
            return False
        with torch.random.fork_rng(devices=[]), collect_auxiliary() as auxiliary:
            self.batch_loss(batch)
        return not auxiliary.losses

    def _scaled_loss(self, batch: Batch, scale: Tensor | float) -> Tensor:
        """This batch's part of the step's mean loss, auxiliary losses included."""
        with collect_auxiliary() as auxiliary:
            loss = self.batch_loss(batch) * scale
        share = torch.as_tensor(self.loss_terms(batch), dtype=torch.float32).to(loss.device, non_blocking=True) * scale
        for value in self._note_auxiliary(auxiliary, share):
            loss = loss + share * value
        self._add_to_mean("loss", loss, share)
        return loss

    def _note_auxiliary(self, auxiliary: Auxiliary, weight: Tensor) -> Iterable[Tensor]:
        """Keeps the values for logging, and returns the losses to add."""
        added: dict[str, Tensor] = {}
        for name, value in auxiliary.losses:
            added[name] = added.get(name, 0) + value
        for name in ({*added} | {*_LOGGED}) & {name for name, _ in auxiliary.scalars} | {*added} & {*_LOGGED}:
            raise InputError(f"The name {name!r} is taken: give add_loss or log_scalar another.")
        for name, scalar in [*added.items(), *auxiliary.scalars]:
            self._add_to_mean(name, weight * scalar, weight)
        return added.values()

    def __init_subclass__(cls, **options: Any) -> None:
        """Lets `add_loss` and `log_scalar` count in a subclass's own `training_step` too."""
        super().__init_subclass__(**options)
        if (own_step := vars(cls).get("training_step")) is None:
            return

        @wraps(own_step)
        def training_step(self: TrainingStep, *arguments: Any, **named: Any) -> Any:
            with collect_auxiliary() as auxiliary:
                result = own_step(self, *arguments, **named)
            for value in self._note_auxiliary(auxiliary, torch.ones((), device=self.device)):
                require(self.automatic_optimization, "add_loss cannot reach a loss under manual optimisation.")
                if result is not None:
                    result = result | {"loss": result["loss"] + value} if isinstance(result, dict) else result + value
            return result

        cls.training_step = training_step  # type: ignore[method-assign]

    def _add_to_mean(self, name: str, weighted: Tensor, weight: Tensor) -> None:
        self._sums[name] = self._sums.get(name, 0) + torch.stack([weighted.detach().float(), weight])

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        # Lightning calls this between the forward and the backward pass, which is too late for micro-batches.
        if not self._has_early_gradients:
            optimizer.zero_grad()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser under mixed precision, and does not return the norm.
        parameters = [parameter for parameter in self.parameters() if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self._gradient_norm = norm = gather(nn.utils.get_total_norm(gradients))
        if gradient_clip_val and gradient_clip_algorithm == "value":
            for gradient in gradients:
                gradient.clamp_(-gradient_clip_val, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grads_with_norm_(parameters, gradient_clip_val, norm)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        step, config = self.global_step, self.config.optimizer
        self._set_rates(optimizer, step)
        optimizer.step(closure=optimizer_closure)
        if self.average is not None and config.average_decay is not None:
            update_average(self.average, self.network, config.average_decay, step)
        self._log_step(step + 1, optimizer.param_groups[0]["lr"])
        self._set_rates(optimizer, step + 1)  # Lightning's LearningRateMonitor reads them before a step.

    def on_train_start(self) -> None:
        for optimizer in self.trainer.optimizers:
            self._set_rates(optimizer, self.global_step)

    def _set_rates(self, optimizer: Optimizer, step: int) -> None:
        """The user's own optimiser, or a scheduler of the user's or of a callback's, takes the schedule's place."""
        for group in [] if self.trainer.lr_scheduler_configs else optimizer.param_groups:
            if "lr_scale" in group:
                group["lr"] = group["lr_scale"] * learning_rate(self.config.optimizer, step, self.total_steps)

    def _log_step(self, step: int, rate: float) -> None:
        trainer, sums, self._sums = self.trainer, self._sums, {}
        if trainer.world_size > 1:
            if step % logging_interval(trainer) and not trainer.is_last_batch and step < self.total_steps:
                return  # Exchanging the sums makes each rank wait for its device.
            mine, sums = [(name, pair.cpu()) for name, pair in sums.items()], {}
            for name, pair in gather_lists(trainer, mine):
                sums[name] = sums.get(name, 0) + pair
        self.scalars = {f"train/{name}": pair[0] / pair[1] for name, pair in sums.items()}
        self.scalars["train/learning_rate"] = torch.as_tensor(rate, dtype=torch.float64)
        self.scalars["train/gradient_norm"] = self._gradient_norm
        for name, value in self.scalars.items() if self.logs_itself or self.has_listeners else []:
            self.log(name, value.float(), prog_bar=name == "train/loss", logger=self.logs_itself and None)

    def configure_optimizers(self) -> Any:
        # Under a loss scaler, the fused optimiser unscales too late for clipping.
        has_scaler = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = self.trainer.strategy.root_device.type in ("cpu", "cuda") and not has_scaler
        self.config.optimizer.require_length(total_steps(self.trainer, 1))
        own = set(self.network.parameters())
        others = {name: parameter for name, parameter in self.named_parameters() if parameter not in own}
        return build_optimizer(
            self.network,
            self.config.optimizer,
            others,
            fused=fused,
            is_pretrained=self.is_pretrained,
            new_parts=self.new_parts,
        )

    @property
    def total_steps(self) -> float:
        return total_steps(self.trainer, self.trainer.num_training_batches)


def split_batch(batch: Batch, tokens: int) -> list[Batch]:
    tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
    fewest = _TOKENS_FOR_A_THREAD * max(2, torch.get_num_threads())
    count = max(1, min(*map(len, tensors.values()), tokens // fewest))
    parts = zip(*(tensor.tensor_split(count) for tensor in tensors.values()), strict=True)
    return [batch | dict(zip(tensors, part, strict=True)) for part in parts]


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, step: int) -> None:
    """Moves an exponential moving average towards the network. Sharded weights are averaged shard by shard."""
    # Without this warm-up, the average of a short run would be mostly its random start.
    lerp_all(list(average.parameters()), list(network.parameters()), 1 - min(decay, step / (step + 9)))
    for averaged, current in zip(average.buffers(), network.buffers(), strict=True):
        averaged.copy_(current)
