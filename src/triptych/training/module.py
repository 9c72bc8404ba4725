"""A task's LightningModule: its network and its checkpoints. `step.py` has how it trains, and `scoring.py` the rest."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import torch
from lightning import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from pydantic import TypeAdapter
from torch import Tensor, nn

from triptych.core.parts import own_random_stream
from triptych.data.description import Described
from triptych.data.loader import PlannedData
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, listing, require, require_range
from triptych.inference.checksums import require_whole_archive
from triptych.inference.folder import RunFolder
from triptych.inference.predictor import Predictor, plain_attributes
from triptych.inference.storage import StoredModel
from triptych.nn.config import ModelConfig
from triptych.plugins import Plugin, is_foreign
from triptych.registry import TaskSpec, find_task, require_trust
from triptych.seeds import drawing_from
from triptych.training import acceleration
from triptych.training.config_files import find_moved_code
from triptych.training.fine_tuning import fitting_weights, freeze, may_be_new, new_parts, open_origin
from triptych.training.lora import LoraConfig, add_adapters, digest_of, merge_adapters
from triptych.training.scoring import EvaluationSteps
from triptych.training.step import TrainingConfig
from triptych.training.unused import Rule

_CHECKPOINT_KEY = "triptych_module"
_POSITIONS = "embedding.positions.table"


@dataclass(frozen=True, kw_only=True)
class TaskConfig(TrainingConfig, ModelConfig):
    """The `model` section of a config."""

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


Config = TypeVar("Config", bound=TaskConfig)


@dataclass(frozen=True)
class StoredData:
    """All that a module needs to know of its data, as a checkpoint keeps it."""

    spec: TaskSpec
    seed: int
    description: Any = None
    tokenizer: Tokenizer | None = None
    members: Mapping[str, "StoredData"] = field(default_factory=dict)
    inherited: StoredModel | None = None
    new_parts: Sequence[str] = ()


ModuleData = PlannedData | StoredData


class TaskModule(EvaluationSteps, Generic[Config, Described]):
    """One model on one kind of data. A task adds `summed_loss`, and a `config_type` if it has settings of its own."""

    config_type: ClassVar[type] = TaskConfig
    unused_rules: ClassVar[Sequence[Rule]] = ()
    """When the task's own settings have no effect."""
    trains_every_weight_each_step: ClassVar[bool] = True
    config: Config

    def __init__(self, config: Config, data: ModuleData, network: nn.Module | None = None) -> None:
        """`data` describes the model, and is not kept. A given `network` takes the place of the task's own."""
        super().__init__()
        self.config, self.spec, self.seed = config, data.spec, data.seed
        self.members: dict[str, TaskModule[Any, Any]] = {"": self}
        """The module of each task, by a batch's `task`."""
        self.start = ""
        """A sentence on the pretrained weights that it starts from, if any."""
        self.validates_start = False
        """Whether the weights that it starts from already answer, and so may turn out to be the best."""
        self.facts: dict[str, Any] = {}
        """What results.json says of that start."""
        self.untrained: list[str] = []
        """The names of the weights that `model.pretrained` did not bring."""
        self._base: str | None = None
        """Under LoRA, a digest of the weights that its checkpoints leave out."""
        self.family: str | None = getattr(getattr(data, "inherited", None), "family", None)
        self.revisions: dict[str, str] = getattr(getattr(data, "inherited", None), "revisions", {})
        self.trained_on: Path | None = getattr(data, "trained_on", None)
        self._skeleton: list[nn.Module] = []  # A list keeps it out of the module's own children.
        self._set_up_for: int | None = None
        self._is_sharded = False
        self.save_hyperparameters({"config": _plain(config)})
        self.set_up(data, network)

    # The network.

    def set_up(self, data: Any, network: nn.Module | None) -> None:
        config, origin = self.config, data.inherited
        require(config.pretrained or config.frozen_layers is None, "model.frozen_layers needs model.pretrained.")
        require(config.pretrained or not config.lora.rank, "model.lora.rank needs model.pretrained.")
        require(
            not config.pretrained or origin or isinstance(data, StoredData),
            "With model.pretrained, the data must be prepared as that model's was: take it from triptych.build.",
        )
        self.description: Described = data.description
        self.tokenizer: Tokenizer | None = data.tokenizer
        self.is_pretrained = bool(config.pretrained)
        is_stored = isinstance(origin, StoredModel)
        self.new_parts = new_parts(origin.config.core, config.core) if is_stored else [*getattr(data, "new_parts", ())]
        self.network = self.seeded_network() if network is None else network
        if config.lora.rank and network is not None:
            self._choose_what_trains(network)
        if config.loss.source:
            self.loss_function = _build_loss(config.loss)
        if isinstance(origin, StoredModel) and origin.read_weights:
            self._start_from(origin.read_weights(), origin)

    def build_network(self, *shared: nn.Module) -> nn.Module:
        network = self.spec.predictor_type.build_network(self.config, self.description, *shared)
        self._choose_what_trains(network)
        return network

    def _choose_what_trains(self, network: nn.Module) -> None:
        freeze(network, self.config.frozen_layers, self.new_parts)
        if self.config.lora.rank:
            add_adapters(network, self.config.lora, partial(may_be_new, parts=self.new_parts))

    def seeded_network(self) -> nn.Module:
        """A new one, which starts from the same weights on every rank."""
        with drawing_from(self.seed):
            return self.build_network()

    def adapt_weights(self, weights: dict[str, Tensor], origin: Described) -> str:
        """Changes pretrained weights in place to fit this data, and returns a clause that says how."""
        return ""

    def fit_positions(self, table: Tensor, count: int) -> Tensor:
        """A pretrained table of learned positions, for `count` of them."""
        return table[:count]

    def _start_from(self, weights: dict[str, Tensor], origin: StoredModel) -> None:
        config, fresh = self.config, self.network.state_dict()
        if _POSITIONS in weights and _POSITIONS in fresh:
            weights[_POSITIONS] = self.fit_positions(weights[_POSITIONS], len(fresh[_POSITIONS]))
        adapted = self.adapt_weights(weights, origin.description)
        may_grow = bool(config.network.source or config.core.feedforward_layer.source)
        weights = fitting_weights(str(config.pretrained), weights, fresh, self.new_parts, may_grow=may_grow)
        self.untrained = sorted(fresh.keys() - weights.keys())
        if not next(self.network.parameters()).is_meta:
            self.network.load_state_dict(weights, strict=False)
            if config.lora.rank:
                frozen = self._frozen_weights()
                self._base, self.strict_loading = digest_of({name: fresh[name] for name in frozen}), False
        rate = f"learn at a rate of up to {config.optimizer.pretrained_rate:g} (model.optimizer.pretrained_lr)"
        rate = "are frozen" if config.frozen_layers == "all" else rate
        rate = f"are frozen, and adapters learn at up to {config.optimizer.lr:g}" if config.lora.rank else rate
        new = f" The new parts learn at up to {config.optimizer.lr:g}." * bool(self.new_parts)
        self.start = f"Starting from {config.pretrained}{adapted}. Its weights {rate}.{new}"

    def _frozen_weights(self) -> list[str]:
        return [name for name, weight in self.network.named_parameters() if not weight.requires_grad]

    def better_start(self) -> str | None:
        """A preset that would likely score higher on this data, if there is one."""
        return None

    @property
    def why_not_sharded(self) -> str | None:
        """What FSDP2 cannot serve, if anything."""
        return None

    def measure_data(self, data: Any) -> None:
        """For layers that take statistics of the training split. `data` is None under a DataLoader of the user's."""

    def setup(self, stage: str) -> None:
        members = getattr(getattr(self.trainer, "datamodule", None), "members", {})
        for task, member in self.members.items() if stage == "fit" else []:
            member.measure_data(members.get(task))

    def configure_model(self) -> None:
        if self._set_up_for != id(self.network):  # A script may put in another between two fits.
            self._set_up_for, self._skeleton = id(self.network), [acceleration.without_weights(self.network)]
            if self.config.optimizer.average_decay is not None:
                self.average = copy.deepcopy(self.network).requires_grad_(False)
            if self.config.activation_checkpointing:
                acceleration.checkpoint_activations(self.network)
            for member in self.members.values() if self.config.compile else []:
                acceleration.compile_training(member.network)
        if self.device_mesh is not None and not self._is_sharded:
            self._is_sharded = True
            bf16 = self.trainer.precision == "bf16-mixed"
            for part in self.children():
                acceleration.shard(part, self.device_mesh["data_parallel"], bf16=bf16)

    def configure_callbacks(self) -> list[Callback]:
        strategy, callbacks = self.trainer.strategy, list[Callback]()
        if strategy.root_device.type == "cuda":
            callbacks.append(acceleration.TensorFloat32(self.config.tf32))
        if isinstance(strategy, ModelParallelStrategy) and self.config.fsdp_reduce_once:
            callbacks.append(acceleration.ReduceOncePerStep())
        return callbacks

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored: dict[str, Any] = {
            "model": _plain(self.config),
            "seed": self.seed,
            "members": {},
            "temperatures": self.temperatures,
        }
        for task, member in self.members.items():
            tokenizer = member.tokenizer and member.tokenizer.to_json()
            stored["members"][task] = {"description": _plain(member.description), "tokenizer": tokenizer}
            if member.tokenizer and member.tokenizer.original:
                # As a tensor, it is loaded with weights_only and is not read until it is needed.
                packed = torch.frombuffer(bytearray(member.tokenizer.original), dtype=torch.uint8)
                stored["members"][task]["original_tokenizer"] = packed
        stored["revisions"] = self.revisions
        stored |= {"facts": self.facts, "new_parts": self.new_parts, "base": self._base, "family": self.family}
        for name in self._frozen_weights() if self._base else []:
            for owner in ("network", "average"):
                checkpoint["state_dict"].pop(f"{owner}.{name}", None)
        checkpoint[_CHECKPOINT_KEY] = self.spec.stored | stored | {"network": type(self._skeleton[0]).__qualname__}
        # A subclass may have saved its arguments, and a checkpoint holds plain values only.
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {
            k: saved[k] for k in saved.keys() - {"config", "data", "network"}
        }
        if self.device_mesh is None:
            for state, optimizer in zip(checkpoint.get("optimizer_states", []), self.trainer.optimizers, strict=False):
                acceleration.number_parameters_as_module_does(state, optimizer.param_groups, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if stored := checkpoint.get(_CHECKPOINT_KEY):
            self.temperatures, own = stored["temperatures"], type(self._skeleton[0]).__qualname__
            require(
                stored["network"] == own,
                f"This checkpoint is of a {stored['network']}, and the module has a {own}: pass one as `network=`.",
            )
            self.family, self.facts = stored.get("family") or self.family, stored.get("facts", {})
            self.revisions = stored.get("revisions") or self.revisions
            self.require_same_base(checkpoint)
            if self._base and "state_dict" in checkpoint:  # FSDP2 has loaded it already.
                checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]

    def require_same_base(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint[_CHECKPOINT_KEY]
        if stored.get("base") != self._base or (self._base and stored["model"]["lora"] != _plain(self.config.lora)):
            raise InputError(
                f"This checkpoint does not fit the weights of {stored['model'].get('pretrained')} as they now are, or "
                "these settings of model.lora."
            )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], *arguments: Any, trust_code: bool = False, **options: Any
    ) -> Self:
        """It needs neither the data nor the config. `trust_code` allows importing the classes that the config names."""
        path, options = Path(checkpoint_path), {"weights_only": True} | options
        require_whole_archive(path)
        stored = torch.load(path, map_location="cpu", weights_only=options["weights_only"], mmap=True)
        if stored := stored.get(_CHECKPOINT_KEY):
            require_trust(stored, trust_code)
            find_moved_code(stored, path.parent.parent)
            spec, members = find_task(stored["task"], stored["task_sha256"]), {}
            for task, member in stored["members"].items():
                own = find_task(task) if task else spec
                description = TypeAdapter(own.predictor_type.description_type).validate_python(member["description"])
                original = member["original_tokenizer"].numpy().tobytes() if "original_tokenizer" in member else None
                tokenizer = member["tokenizer"] and Tokenizer.from_json(member["tokenizer"], original)
                origin = None
                if stored.get("base"):  # The checkpoint holds the adapters alone.
                    name, run = stored["model"]["pretrained"], RunFolder(path.parent.parent)
                    origin = open_origin(name, own.name, run, trust_code=trust_code)
                parts = stored.get("new_parts", ())
                members[task] = StoredData(own, stored["seed"], description, tokenizer, {}, origin, parts)
            cls = spec.module_type if cls is TaskModule else cls  # type: ignore[assignment]
            data = members.get("") or StoredData(spec, stored["seed"], members=members)
            options = {"config": TypeAdapter(cls.config_type).validate_python(stored["model"]), "data": data} | options
        if not {"config", "data"} <= options.keys():
            raise InputError(f"{path} does not describe its model: pass `config=` and `data=`.")
        return super().load_from_checkpoint(path, *arguments, **options)

    # Predictors.

    def predictor(self, task: str = "") -> Predictor[Any, Any, Any]:
        """A calibrated copy of the current model, to call on raw inputs or to `save`. Every rank must call this."""
        require(task in self.members, f"Choose the task among {listing(self.members)}.")
        return self.predictors(copied=True)[task]

    def predictors(self, *, copied: bool = False) -> dict[str, Predictor[Any, Any, Any]]:
        """By task, over the weights to evaluate, whole and in fp32. Unless `copied`, those may be the module's own."""
        network = self.network if self.average is None else self.average
        if copied or self._base or self._is_sharded or next(network.parameters()).dtype != torch.float32:
            # Ranks take different numbers of decoding steps, so they cannot gather shards as they go.
            weights = {name: weight.clone() for name, weight in acceleration.gather_weights(network).items()}
            network = self._empty_copy()
            network.load_state_dict(weights, assign=True)
            merge_adapters(network := network.to(self.device, torch.float32).eval())
        predictors = {}
        for task, member in self.members.items():
            details = member.config, member.description, member.tokenizer, self.temperatures.get(task, 1.0)
            predictors[task] = member.spec.predictor_type(member.spec, network.get_submodule(task), *details)
            predictors[task].seed, predictors[task].family = self.seed, self.family
            predictors[task].revisions = self.revisions
            predictors[task].trained_on = member.trained_on
        return predictors

    def _empty_copy(self) -> nn.Module:
        """Of the network as it now is, without weights, and not sharded or compiled."""

        def classes(network: nn.Module) -> list[tuple[str, type]]:
            return [(name, type(part)) for name, part in network.named_modules()]

        if not self._is_sharded and (not self._skeleton or classes(self._skeleton[0]) != classes(self.network)):
            self._skeleton = [acceleration.without_weights(self.network)]
        network = copy.deepcopy(self._skeleton[0])
        for name, part in self.network.named_modules():
            vars(network.get_submodule(name)).update(plain_attributes(part))
        return network


def module_over(origin: StoredModel, name: str, description: Any, **changes: Any) -> TaskModule[Any, Any]:
    """A module that holds the weights of `origin`, fitted to a description and to other `model` settings."""
    kind, settings = origin.spec.module_type, vars(origin.config) | changes | {"pretrained": name}
    data = StoredData(origin.spec, origin.seed, description, origin.tokenizer, inherited=origin)
    return kind(kind.config_type(**settings), data).eval()


def _build_loss(loss: Plugin) -> nn.Module:
    if not is_foreign(loss.source):  # torch's losses take their weights as tensors, and a config has lists.
        lists = {
            name: value for name, value in loss.args.items() if name.endswith("weight") and isinstance(value, list)
        }
        loss = replace(loss, args=loss.args | {name: torch.tensor(value).float() for name, value in lists.items()})
    with own_random_stream("loss"):
        return loss.build(nn.Module)


def _plain(settings: Any) -> Any:
    return json.loads(json.dumps(asdict(settings)))
