"""A classifier's teacher: its classes' probabilities, its number or its features are the targets."""

from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.data.loader import Batch
from triptych.errors import listing, require
from triptych.tasks.classification.classes import head_rows
from triptych.tasks.classification.losses import squared_error
from triptych.training.teacher import Teacher


class ClassifierTeacher(Teacher):
    has_features = True

    def check(self, module: Any, data: Any) -> None:
        own, theirs = module.description, self.stored.description
        require(
            module.config.teacher_target != "outputs" or head_rows(theirs.classes, own.classes),
            f"model.teacher: {self.name} has {listing(theirs.classes.keys) or 'no classes'}, and the data has "
            f"{listing(own.classes.keys)}. Fine-tune it on this data first, or set --data.labelled_by.",
        )
        require(
            getattr(own, "image", None) == getattr(theirs, "image", None),
            f"model.teacher: {self.name} reads images of another size or normalisation. Start from it with "
            "--model.pretrained, or prepare the data as it was prepared.",
        )
        super().check(module, data)
        if module.config.teacher_target == "features":
            self._check_features(module, data)

    def _check_features(self, module: Any, data: Any) -> None:
        config, theirs = module.config, cast(Any, self.stored.config)
        require(
            (config.core.width, config.pooling) == (theirs.core.width, theirs.pooling),
            f"model.teacher_target features needs the width and the pooling of {self.name}: "
            f"{theirs.core.width} and {theirs.pooling}.",
        )
        require(
            not (config.network.source or theirs.network.source),
            "model.teacher_target features needs the built-in network, in the teacher too.",
        )
        origin = getattr(data, "inherited", None)
        answers = origin and (config.probe_first or head_rows(origin.description.classes, module.description.classes))
        require(
            answers or config.teacher_weight < 1,
            "Features alone leave a new head untrained: set --model.teacher_weight below 1.",
        )

    def output_loss(self, module: Any, batch: Batch) -> Tensor:
        weight, by_features = module.config.teacher_weight, module.config.teacher_target == "features"
        distance, logits = (self._from_features if by_features else self._from_answers)(module, batch)
        return weight * distance + (1 - weight) * module.loss_of(logits, batch["targets"])

    def _from_features(self, module: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives the summed squared error, each as a share of the teacher's squared length, and the module's logits."""
        features = module.network.features(batch["inputs"])
        with torch.no_grad():
            wanted = cast(Any, self.network).features(batch["inputs"]).float()
        shares = (features.float() - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)
        return shares.sum(), module.network.head(features)

    def _from_answers(self, module: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        config, own, theirs = module.config, module.description.classes, self.stored.description.classes
        logits, _ = module.outputs_and_targets(batch)
        wanted, heat = self.run(module, batch)[:, head_rows(theirs, own)].float(), config.teacher_temperature
        soft, wanted_soft = logits.float() / heat, wanted / heat
        if own.scale:
            distance = squared_error(logits, (theirs.values(wanted) - own.scale[0]) / own.scale[1])
        elif own.multilabel:
            cross_entropy = partial(F.binary_cross_entropy_with_logits, target=wanted_soft.sigmoid(), reduction="sum")
            distance = heat**2 * (cross_entropy(soft) - cross_entropy(wanted_soft))
        else:
            distance = heat**2 * F.kl_div(soft.log_softmax(-1), wanted_soft.softmax(-1), reduction="sum")
        return distance, logits
