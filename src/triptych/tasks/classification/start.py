"""A classifier's start from a pretrained model: its own head, or a linear probe on its frozen features."""

import logging
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.data.module import DataModule
from triptych.errors import InputError
from triptych.tasks.classification.classes import LAST_LAYER, ClassifierDescription, head_rows, rescale
from triptych.tasks.classification.probe import features_of, fit_probe, fit_ridge, pass_through, probe_rows
from triptych.training.start import Start

logger = logging.getLogger(__name__)

_FEW_EXAMPLES, _FEW_IN_A_CLASS = 2000, 50


class ClassifierStart(Start):
    few_shot_preset: ClassVar[str]
    _wants_probe = False
    _features: Tensor | None = None
    """This holds the training split's features by row, if the frozen network never changes them."""
    _held_out: dict[int, Tensor] | None = None
    """This holds the features of the validation batches so far, by each batch's first row."""

    def adapt_weights(self, weights: dict[str, Tensor], origin: ClassifierDescription) -> str:
        module, classes = self.module, self.module.description.classes
        if rows := head_rows(origin.classes, classes):
            weights |= {name: weights[name][rows] for name in LAST_LAYER}
            if origin.classes.scale and classes.scale:
                rescale(weights, origin.classes.scale, classes.scale)
            self.is_validated = module.config.probe_first
            return ", with its own head, whose classes are yours"
        # From zero, a new head sends no random gradient into the pretrained layers.
        weights |= {name: torch.zeros(module.network.get_parameter(name).shape) for name in LAST_LAYER}
        self._wants_probe = self.is_validated = module.config.probe_first and self._has_plain_network
        return ", with a new head"

    def setup(self, stage: str, data: Any) -> None:
        self._features = self._held_out = None
        if stage != "fit" or not (self._wants_probe and self.is_validated and isinstance(data, DataModule)):
            return
        self._wants_probe = False
        try:
            rows = probe_rows(data)
        except InputError as error:
            logger.warning(f"The head starts from zero, since {error}")
            return
        self._keep_features(data)
        features = self._frozen_features(data, rows) if self._features is None else self._features[rows]
        self._fit_head(features, self.module.description.classes.targets(data.corpus.take("target", rows)))

    def _fit_head(self, features: Tensor, targets: Tensor) -> None:
        classes, head = self.module.description.classes, self.module.network.head
        was_training = head.training
        inputs = pass_through(head.eval(), features.to(head.output.weight)).float().cpu()
        head.train(was_training)
        if classes.scale:
            weight, bias, rmse = fit_ridge(inputs, targets)
            facts = {"cross_validated_rmse": (rmse := rmse * classes.scale[1])}
            score = f"an RMSE of {rmse:.4g}"
        else:
            is_fine_tuned = not self._trains_head_alone
            probe = fit_probe(inputs, targets, classes.multilabel, self.module.class_weights, soft=is_fine_tuned)
            weight, bias = probe.weight, probe.bias
            facts = {"C": probe.strength, "cross_validated_accuracy": probe.accuracy}
            score = f"an accuracy of {probe.accuracy:.1%}"
        head.output.load_state_dict({"weight": weight, "bias": bias})
        self.facts["probe"] = {"examples": len(targets), **facts}
        logger.info(f"The head starts as a linear probe, with {score} in cross-validation.")

    def on_train_start(self, data: Any) -> None:
        if isinstance(data, DataModule):
            self._keep_features(data)

    def better_preset(self) -> str | None:
        classes = self.module.description.classes
        is_few = classes.examples < max(_FEW_EXAMPLES, _FEW_IN_A_CLASS * len(classes))
        return self.few_shot_preset if is_few and not self.is_pretrained else None

    @property
    def knows_features(self) -> bool:
        return self._features is not None

    def known_outputs(self, batch: Batch) -> Tensor | None:
        if self._features is None or "rows" not in batch:
            return None
        head = self.module.network.head
        return head(self._features[batch["rows"]].to(self.module.device, head.output.weight.dtype))

    def records(self, scorer: Any, batch: Batch) -> list[Any]:
        if self._held_out is None or self.module.trainer.testing:
            return super().records(scorer, batch)
        if (first := batch["rows"][0]) not in self._held_out:
            self._held_out[first] = features_of(scorer.predictor, batch["examples"])
        return scorer.records(batch["examples"], self._held_out[first])

    @property
    def _has_plain_network(self) -> bool:
        """Tells whether the network's logits are known to be its `head` applied to its `features`."""
        network, usual = self.module.network, self.module.spec.network_type
        return type(network).forward is usual.forward and isinstance(network.head, nn.Sequential)

    @property
    def _trains_head_alone(self) -> bool:
        weights = self.module.network.named_parameters()
        return all(name.startswith("head.") for name, weight in weights if weight.requires_grad)

    def _keep_features(self, data: DataModule[Any, Any]) -> None:
        config = self.module.config
        if self._features is not None or config.frozen_layers != "all" or not self._trains_head_alone:
            return
        # FSDP2 gathers the head's weights only in a pass through the whole network.
        is_whole = not isinstance(self.module.trainer.strategy, ModelParallelStrategy)
        is_perturbed = data.is_augmented or bool(getattr(config, "adversarial_noise", 0))
        if is_whole and self._has_plain_network and not is_perturbed:
            rows = data.corpus.splits["train"]
            logger.info(f"Computing the features of {len(rows):,} examples, once.")
            features = self._frozen_features(data, rows)
            self._features = features.new_zeros(len(data.corpus.examples), features.shape[1])
            self._features[rows], self._held_out = features, {}

    def _frozen_features(self, data: DataModule[Any, Any], rows: np.ndarray) -> Tensor:
        """Computes features in the same batches on every rank and on resuming, so that they round alike."""
        module = self.module
        was_training, place = module.network.training, module.device
        predictor = module.as_predictor(module.to(module.trainer.strategy.root_device).eval().evaluated_network())
        predictor.warns = False
        features = features_of(predictor, data.examples(rows))
        module.to(place).train(was_training)
        return features
