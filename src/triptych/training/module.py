"""The one LightningModule that every task's own builds on."""

import copy
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
import torchmetrics
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from triptych._support.seeds import seed_step, seeded_rng
from triptych.core.auxiliary import collect_auxiliary
from triptych.data.description import Described
from triptych.data.loader import Batch, PlannedData
from triptych.data.tokenizer import Tokenizer
from triptych.errors import require
from triptych.evaluation.scorer import Metric
from triptych.models.predictor import Predictor
from triptych.storage.model_folder import StoredModel
from triptych.training import stored_module
from triptych.training.accelerated import Accelerated
from triptych.training.added_metrics import describe_metrics
from triptych.training.micro_batches import MicroBatches
from triptych.training.operations import mean_batch
from triptych.training.optimizer import build_optimizer, clip_gradients, set_rates, update_average
from triptych.training.own_loss import build_loss
from triptych.training.run_length import total_steps
from triptych.training.scoring import Scoring
from triptych.training.start import Start
from triptych.training.step_log import OwnStepLosses, StepLog
from triptych.training.stored_module import StoredData
from triptych.training.task_config import TaskConfig
from triptych.training.teacher import Teacher
from triptych.training.unused_rules import Facts, Rule

Config = TypeVar("Config", bound=TaskConfig)
ModuleData = PlannedData | StoredData


class TaskModule(LightningModule, Generic[Config, Described]):
    """One model on one kind of data. A task writes `summed_loss`, and may add `forward` and `build_metrics`."""

    config_type: ClassVar[type] = TaskConfig
    start_type: ClassVar[type[Start]] = Start
    scoring_type: ClassVar[type[Scoring]] = Scoring
    teacher_type: ClassVar[type[Teacher]] = Teacher
    batch_keys: ClassVar[tuple[str, ...]] = ("inputs", "targets")
    """The tensors of a training batch. A DataLoader of your own gives them as a dict, or as a tuple in this order."""
    causal_key: ClassVar[str | None] = None
    """The batch's token ids that must not see later ones, if any. A run tests `causal_outputs` for leaks."""
    plain_settings: ClassVar[Mapping[str, Any]] = {}
    """The settings under which `summed_loss` is the loss that is reported."""
    unused_rules: ClassVar[Sequence[Rule]] = ()
    """They say when one of the task's own settings has no effect."""
    trains_every_weight_each_step: ClassVar[bool] = True
    part_name = ""
    """If this module is one of another's `parts`, this names its network there, and its files in a run."""

    def __init__(self, config: Config, data: ModuleData, network: nn.Module | None = None) -> None:
        """`data` describes the model, and is not kept. A given `network` takes the place of the task's own."""
        super().__init__()
        self.config, self.spec, self.seed = config, data.spec, data.seed
        self.average: nn.Module | None = None
        """A moving average of the network's weights, if the config asks for one."""
        self.loss_function: nn.Module | None = None
        """The user's loss, from `model.loss`."""
        self.start, self.scoring = self.start_type(self, data), self.scoring_type(self)
        self.micro_batches, self.step_log = MicroBatches(self), StepLog(self)
        self.accelerated = Accelerated(self)
        self.teacher = self.teacher_type(name, data.spec.name) if (name := getattr(config, "teacher", None)) else None
        self.save_hyperparameters({"config": stored_module.as_plain_values(config)})
        self.set_up(data, network)

    def set_up(self, data: Any, network: nn.Module | None) -> None:
        self.description = self.description_of(data)
        self.tokenizer: Tokenizer | None = data.tokenizer
        self.network = self.seeded_network() if network is None else network
        self.loss_function = build_loss(self.config.loss)
        self.start.load(data, is_given=network is not None)

    def description_of(self, data: Any) -> Described:
        """Prepared data serves many runs, so a task adds here what only this run knows."""
        return data.description

    def build_network(self, *shared: nn.Module) -> nn.Module:
        network = self.spec.build_network(self.config, self.description, *shared)
        self.start.choose_what_trains(network)
        return network

    def seeded_network(self) -> nn.Module:
        """Builds a new network, which starts from the same weights on every rank."""
        with seeded_rng(self.seed):
            return self.build_network()

    @property
    def parts(self) -> Sequence["TaskModule[Any, Any]"]:
        """Lists the modules that each have a model to score and save."""
        return [self]

    # What a task defines.

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.network(*inputs, **options)

    def summed_loss(self, batch: Batch) -> Tensor:
        """The loss is summed, since only the batch plan knows how many terms the whole optimiser step has."""
        raise NotImplementedError

    @staticmethod
    def build_metrics(description: Any) -> dict[str, torchmetrics.Metric]:
        """The task's scorer feeds these with a whole split, in validation, the test and `evaluate` alike."""
        return {}

    def loss_terms(self, batch: Batch) -> Tensor | int:
        """Counts the terms of that sum: one for each example, unless the task's plan counts tokens."""
        return len(batch[self.batch_keys[0]])

    def outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives the two arguments of a loss."""
        known = self.start.known_outputs(batch)
        return self(batch["inputs"]) if known is None else known, batch["targets"]

    def causal_outputs(self, network: nn.Module, batch: Batch) -> Tensor:
        """Gives (batch, tokens, ...), with one output for each token of `causal_key`."""
        return network(*(batch[key] for key in self.batch_keys[:-1]))

    def tokens_in(self, batch: Batch) -> int:
        """Counts the tokens that the core reads for a training batch, padding included."""
        return max(batch[key].numel() for key in self.batch_keys)

    @property
    def why_not_sharded(self) -> str | None:
        """Names what FSDP2 cannot serve, if anything."""
        return None if (target := self.config.teacher_target) == "outputs" else f"model.teacher_target {target}"

    @staticmethod
    def in_context(key: str, facts: Facts) -> tuple[str, Facts]:
        """Gives a setting's key as `unused_rules` spell it, and the facts that decide whether it has an effect."""
        return key, facts

    # Training.

    def training_step(self, batch: Batch | Sequence[Tensor], batch_idx: int) -> Tensor:
        batch = self.as_batch(batch)
        if "seed" in batch:  # Dropout depends on the batch and the rank alone, so resuming needs no random state.
            seed_step(batch["seed"], self.device)
        # Lightning averages over ranks and accumulated batches. The plan's scale weighs them by their sizes instead.
        shards = self.trainer.world_size * self.trainer.accumulate_grad_batches
        if "scale" in batch:
            scale = batch["scale"] * (batch["shards_per_step"] / shards)
        else:
            scale = 1 / self.loss_terms(batch) / shards
        return self.micro_batches.total(lambda part: self._scaled_loss(part, scale), batch, batch_idx) * shards

    def _scaled_loss(self, batch: Batch, scale: Tensor | float) -> Tensor:
        """Gives this batch's part of the step's mean loss, with whatever its layers passed to `add_loss`."""
        with collect_auxiliary() as auxiliary:
            loss = self.batch_loss(batch) * scale
        share = torch.as_tensor(self.loss_terms(batch), dtype=torch.float32).to(loss.device, non_blocking=True) * scale
        for value in self.step_log.add_auxiliary(auxiliary, share):
            loss = loss + share * value
        self.step_log.add("loss", loss, share)
        return loss

    def batch_loss(self, batch: Batch) -> Tensor:
        """Gives the task's summed loss, or a teacher's or the user's in its place."""
        if self.teacher:
            return self.teacher.loss(self, batch)
        if self.loss_function is None:
            return self.summed_loss(batch)
        return self.loss_function(*self.outputs_and_targets(batch)).mean() * self.loss_terms(batch)

    def operations_per_unit(self, data: Any) -> float:
        """Estimates the operations of training on one `data.unit`. It leaves gradients behind, so call it on a copy."""
        operations, units = mean_batch(self, data)
        return operations / units

    def as_batch(self, batch: Batch | Sequence[Tensor]) -> Batch:
        return batch if isinstance(batch, dict) else dict(zip(self.batch_keys, batch, strict=True))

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
            bf16=self.trainer.precision.startswith("bf16"),
            is_pretrained=self.start.is_pretrained,
            new_parts=self.start.new_parts,
        )

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        # Lightning calls this between the forward and the backward pass, which is too late for micro-batches.
        if not self.micro_batches.has_gradients:
            optimizer.zero_grad()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.step_log.gradient_norm = clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        step, decay = self.global_step, self.config.optimizer.average_decay
        self._set_rates(optimizer, step)
        optimizer.step(closure=optimizer_closure)
        if self.average is not None and decay is not None:
            update_average(self.average, self.network, decay, step)
        self.step_log.finish(step + 1, optimizer.param_groups[0]["lr"])
        self._set_rates(optimizer, step + 1)  # Lightning's LearningRateMonitor reads them before a step.

    def _set_rates(self, optimizer: Optimizer, step: int) -> None:
        if not self.trainer.lr_scheduler_configs:  # A scheduler of the user's takes the schedule's place.
            set_rates(optimizer, self.config.optimizer, step, self.total_steps)

    @property
    def total_steps(self) -> float:
        return total_steps(self.trainer, self.trainer.num_training_batches)

    def setup(self, stage: str) -> None:
        if self.teacher and stage == "fit":
            self.teacher.check(self, self.planned_data)
        self.start.setup(stage, self.planned_data)

    @property
    def planned_data(self) -> Any:
        """Gives the Trainer's DataModule, or None if the Trainer was given loaders or a DataModule of another kind."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, PlannedData) else None

    def configure_model(self) -> None:
        if self.accelerated.is_new_network() and self.config.optimizer.average_decay is not None:
            self.average = copy.deepcopy(self.network).requires_grad_(False)
        self.accelerated.apply()

    def configure_callbacks(self) -> list[Callback]:
        has_own_step = type(self).training_step is not TaskModule.training_step
        return self.accelerated.callbacks() + ([OwnStepLosses()] if has_own_step else [])

    def on_train_start(self) -> None:
        for optimizer in self.trainer.optimizers:
            self._set_rates(optimizer, self.global_step)
        self.start.on_train_start(self.planned_data)
        if self.teacher:
            self.teacher.require_unchanged(self)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        for part in self.parts:
            part.scoring.scorer = None  # It may hold a gathered copy of the weights.

    # Validation, the test and prediction go through the predictor, as a saved model does.

    @property
    def metrics(self) -> list[Metric]:
        """Lists what is reported. The first picks the best checkpoint by default."""
        scorer = self.spec.scorer_for(self.description)
        return [*scorer.metrics_for(self.description), *describe_metrics(self.config, scorer, self.description)]

    @property
    def main_metrics(self) -> list[str]:
        """Names the metrics that stand for the whole model, if the first alone does not."""
        return []

    @property
    def constant_metrics(self) -> Sequence[str]:
        """Names the metrics that are left out when the data allows them only one value."""
        return self.spec.scorer_type.constant_metrics

    def further_test_scores(self, data: Any, rows: Sequence[int]) -> dict[str, float]:
        """Gives the scores that only the test has. `rows` are those of `data` that the test has scored."""
        return {}

    def on_validation_epoch_start(self) -> None:
        self.scoring.begin(quick=True)

    def validation_step(self, batch: Batch | Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.scoring.step(self.as_batch(batch), "validation", dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self.scoring.log("validation")

    def on_test_epoch_start(self) -> None:
        self.scoring.begin(quick=False)

    def test_step(self, batch: Batch | Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.scoring.step(self.as_batch(batch), "test", dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.scoring.log("test")

    def on_predict_epoch_start(self) -> None:
        self._predict: Callable[[Any], Any] = self.as_predictor(self.evaluated_network())

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A list of raw inputs gives the results of `triptych predict`, and tensors give the network's output."""
        batch = [batch] if isinstance(batch, Tensor) else batch
        require(
            not (isinstance(batch, dict) and "examples" in batch),
            "This loader is for scoring: give Trainer.predict the DataModule, raw inputs or tensors.",
        )
        if isinstance(batch, dict) or isinstance(batch[0], Tensor):
            inputs = [batch[key] for key in self.batch_keys[:-1]] if isinstance(batch, dict) else batch
            return self(*inputs[: len(self.batch_keys) - 1])
        return self._predict(batch)

    def predictor(self) -> Predictor[Any, Any, Any]:
        """Gives a calibrated copy of the model, to call on raw inputs or to `save`. Every rank must call this."""
        return self.as_predictor(self.evaluated_network(copied=True))

    def evaluated_network(self, *, copied: bool = False) -> nn.Module:
        """Gives the network as it is scored and saved. Unless `copied`, its weights may be the module's own."""
        return self.accelerated.whole_network(copied=copied or self.start.base_digest is not None)

    def as_predictor(self, network: nn.Module) -> Predictor[Any, Any, Any]:
        details = self.config, self.description, self.tokenizer, self.scoring.temperature
        predictor = self.spec.predictor_type(self.spec, network, *details)
        predictor.seed, predictor.family, predictor.revisions = self.seed, self.start.family, self.start.revisions
        predictor.trained_on = self.start.trained_on
        return predictor

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored_module.save(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored_module.restore(self, checkpoint)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], *arguments: Any, trust_code: bool = False, **options: Any
    ) -> Self:
        """It needs neither the data nor the config. `trust_code` allows importing the classes that the config names."""
        path, options = Path(checkpoint_path), {"weights_only": True} | options
        if found := stored_module.read(path, weights_only=options["weights_only"], trust_code=trust_code):
            settings, data = found
            cls = data.spec.module_type if cls is TaskModule else cls  # type: ignore[assignment]
            options = {"config": stored_module.as_config(cls.config_type, settings), "data": data} | options
        require(
            {"config", "data"} <= options.keys(), f"{path} does not describe its model: pass `config=` and `data=`."
        )
        return super().load_from_checkpoint(path, *arguments, **options)


def module_from_stored_model(origin: StoredModel, name: str, description: Any, **changes: Any) -> TaskModule[Any, Any]:
    """Builds a module with the weights of `origin`, fitted to a description and to other `model` settings."""
    kind, settings = origin.spec.module_type, vars(origin.config) | changes | {"pretrained": name}
    data = StoredData(origin.spec, origin.seed, description, origin.tokenizer, inherited=origin)
    return kind(kind.config_type(**settings), data).eval()
