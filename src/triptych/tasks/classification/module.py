"""Training either classifier, for one label an example or several: its loss, and its start as a linear probe."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.data.module import DataModule
from triptych.errors import InputError
from triptych.tasks.classification.classes import LAST_LAYER, ClassifierDescription, head_rows, rescale
from triptych.tasks.classification.probe import features_of, fit_probe, fit_ridge, pass_through, probe_rows
from triptych.training.module import SmoothedConfig, TaskModule
from triptych.training.unused import Rule, replaced_by_own_loss

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig(SmoothedConfig):
    class_weights: Literal["none", "balanced"] = "none"
    """balanced: a rare class weighs as much in the loss as a common one."""
    probe_first: bool = True
    """With model.pretrained, start a new head as a linear probe on the frozen features, and not from zero."""


_FEW_EXAMPLES, _FEW_IN_A_CLASS = 2000, 50

Config = TypeVar("Config", bound=ClassificationConfig)
Described = TypeVar("Described", bound=ClassifierDescription)


class ClassificationModule(TaskModule[Config, Described]):
    """Its targets are (batch, classes) probabilities or, from a DataLoader of your own, class numbers.

    In regression they are (batch, 1) standardised values.
    """

    unused_rules: ClassVar[Sequence[Rule]] = (
        replaced_by_own_loss(r"model\.class_weights"),
        Rule(
            r"model\.(class_weights|label_smoothing)",
            lambda f: f.data.description.classes.scale,
            "the target is a number",
            refuses=True,
        ),
    )

    plain_settings: ClassVar[Mapping[str, Any]] = {"label_smoothing": 0.0, "class_weights": "none"}
    few_shot_preset: ClassVar[str | None] = None
    _wants_probe = False
    _features: Tensor | None = None
    """Of the training split, by row, if they never change."""
    _held_out: dict[int, Tensor] | None = None
    """The same for the validation batches so far, by their first row."""

    @property
    def class_weights(self) -> Tensor | None:
        return None if self.config.class_weights == "none" else self._balanced_weights

    @cached_property
    def _balanced_weights(self) -> Tensor:
        return self.description.classes.balanced_weights()

    def summed_loss(self, batch: Batch) -> Tensor:
        return self.loss_of(*self.outputs_and_targets(batch))

    def outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self._features is None or "rows" not in batch:
            return super().outputs_and_targets(batch)
        head: Any = self.network.head
        return head(self._features[batch["rows"]].to(self.device, head.output.weight.dtype)), batch["targets"]

    def tokens_in(self, batch: Batch) -> int:
        return super().tokens_in(batch) if self._features is None else 0

    def loss_of(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.description.classes.scale:
            return F.mse_loss(logits.float(), targets.float().view_as(logits), reduction="sum")
        targets = F.one_hot(targets, logits.shape[1]) if targets.ndim == 1 else targets
        logits, targets = logits.float(), targets.float()
        smoothing, weights = self.config.label_smoothing, self.class_weights
        weights = None if weights is None else weights.to(logits.device, non_blocking=True)
        # Smoothing is spread over the classes, and left out of their weights: weighted, it would favour rare classes.
        if self.description.classes.multilabel:
            smoothed = targets * (1 - smoothing) + smoothing / targets.shape[1]
            losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
            return (losses if weights is None else losses * (1 + targets * (weights - 1))).sum()
        losses = F.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="none")
        return (losses if weights is None else losses * (targets * weights).sum(1)).sum()

    def adapt_weights(self, weights: dict[str, Tensor], origin: Described) -> str:
        if rows := head_rows(origin.classes, self.description.classes):
            weights |= {name: weights[name][rows] for name in LAST_LAYER}
            if origin.classes.scale and (scale := self.description.classes.scale):
                rescale(weights, origin.classes.scale, scale)
            self.validates_start = self.config.probe_first
            return ", with its own head, whose classes are yours"
        # From zero, a new head sends no random gradient into the pretrained layers.
        weights |= {name: torch.zeros(self.network.get_parameter(name).shape) for name in LAST_LAYER}
        self._wants_probe = self.validates_start = self.config.probe_first and self._has_plain_network
        return ", with a new head"

    @property
    def _has_plain_network(self) -> bool:
        """Whether its logits are known to be `head` of `features`."""
        forward = self.spec.predictor_type.network_type.forward
        return type(self.network).forward is forward and isinstance(self.network.head, nn.Sequential)

    @property
    def _trains_head_alone(self) -> bool:
        return all(name.startswith("head.") for name, weight in self.network.named_parameters() if weight.requires_grad)

    def _keeps_features(self, data: DataModule[Any, Any]) -> bool:
        is_frozen = self.config.frozen_layers == "all" and self._trains_head_alone
        # FSDP2 gathers the head's weights only in a pass through the whole network.
        is_whole = not isinstance(self.trainer.strategy, ModelParallelStrategy)
        is_perturbed = data.is_augmented or bool(getattr(self.config, "adversarial_noise", 0))
        return is_frozen and is_whole and self._has_plain_network and not is_perturbed

    def _frozen_features(self, data: DataModule[Any, Any], rows: np.ndarray) -> Tensor:
        # The same batches on every rank and after resuming, so that the rounding is the same.
        was_training, place = self.network.training, self.device
        predictor: Any = self.to(self.trainer.strategy.root_device).eval().predictors()[""]
        predictor.warns = False
        features = features_of(predictor, data.examples(rows))
        self.to(place).train(was_training)
        return features

    def _keep_features(self, data: DataModule[Any, Any]) -> None:
        if self._features is None and self._keeps_features(data):
            rows = data.corpus.splits["train"]
            logger.info(f"Computing the features of {len(rows):,} examples, once.")
            features = self._frozen_features(data, rows)
            self._features = features.new_zeros(len(data.corpus.examples), features.shape[1])
            self._features[rows], self._held_out = features, {}

    def setup(self, stage: str) -> None:
        """The probe comes before the weights are averaged or sharded."""
        super().setup(stage)
        self._features = self._held_out = None
        data = getattr(self.trainer, "datamodule", None)
        if stage != "fit" or not (self._wants_probe and self.validates_start and isinstance(data, DataModule)):
            return
        self._wants_probe = False
        try:
            rows = probe_rows(data)
        except InputError as error:
            logger.warning(f"The head starts from zero, since {error}")
            return
        self._keep_features(data)
        features = self._frozen_features(data, rows) if self._features is None else self._features[rows]
        classes, head = self.description.classes, cast(Any, self.network.head)
        was_training = head.training
        inputs = pass_through(head.eval(), features.to(head.output.weight)).float().cpu()
        head.train(was_training)
        targets, goes_on = classes.targets(data.corpus.take("target", rows)), not self._trains_head_alone
        if classes.scale:
            weight, bias, rmse = fit_ridge(inputs, targets)
            head.output.load_state_dict({"weight": weight, "bias": bias})
            self.facts["probe"] = {"examples": len(rows), "cross_validated_rmse": (rmse := rmse * classes.scale[1])}
            logger.info(f"The head starts as a linear probe, with an RMSE of {rmse:.4g} in cross-validation.")
            return
        probe = fit_probe(inputs, targets, classes.multilabel, self.class_weights, soft=goes_on)
        head.output.load_state_dict({"weight": probe.weight, "bias": probe.bias})
        self.facts["probe"] = {"examples": len(rows), "C": probe.strength, "cross_validated_accuracy": probe.accuracy}
        logger.info(f"The head starts as a linear probe, with an accuracy of {probe.accuracy:.1%} in cross-validation.")

    def on_train_start(self) -> None:
        """A resumed run has its weights only now."""
        super().on_train_start()
        if isinstance(data := getattr(self.trainer, "datamodule", None), DataModule):
            self._keep_features(data)

    def records_of(self, batch: Batch) -> list[Any]:
        scorer: Any = self.scorers[""]
        if self._held_out is None or self.trainer.testing:
            return super().records_of(batch)
        if (first := batch["rows"][0]) not in self._held_out:
            self._held_out[first] = features_of(scorer.predictor, batch["examples"])
        return scorer.records(batch["examples"], self._held_out[first])

    def better_start(self) -> str | None:
        classes = self.description.classes
        is_few = classes.examples < max(_FEW_EXAMPLES, _FEW_IN_A_CLASS * len(classes))
        return self.few_shot_preset if is_few and not self.is_pretrained else None
