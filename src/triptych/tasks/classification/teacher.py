"""A classifier's teacher: its classes' probabilities, or its number, are the targets."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from triptych.data.loader import Batch
from triptych.errors import listing, require
from triptych.tasks.classification.classes import head_rows
from triptych.tasks.classification.losses import squared_error
from triptych.training.teacher import Teacher


class ClassifierTeacher(Teacher):
    def check(self, module: Any, data: Any) -> None:
        own, theirs = module.description, self.stored.description
        require(
            module.config.teacher_target == "layers" or head_rows(theirs.classes, own.classes),
            f"model.teacher: {self.name} has {listing(theirs.classes.keys) or 'no classes'}, and the data has "
            f"{listing(own.classes.keys)}. Fine-tune it on this data first.",
        )
        require(
            getattr(own, "image", None) == getattr(theirs, "image", None),
            f"model.teacher: {self.name} reads images of another size or normalisation. Start from it with "
            "--model.pretrained, or prepare the data as it was prepared.",
        )
        super().check(module, data)

    def output_loss(self, module: Any, batch: Batch) -> Tensor:
        config, own, theirs = module.config, module.description.classes, self.stored.description.classes
        logits, targets = module.outputs_and_targets(batch)
        wanted, heat = self.run(module, batch)[:, head_rows(theirs, own)].float(), config.teacher_temperature
        soft, wanted_soft = logits.float() / heat, wanted / heat
        if own.scale:
            distance = squared_error(logits, (theirs.values(wanted) - own.scale[0]) / own.scale[1])
        elif own.multilabel:
            distance = heat**2 * F.binary_cross_entropy_with_logits(soft, wanted_soft.sigmoid(), reduction="sum")
        else:
            distance = heat**2 * F.kl_div(soft.log_softmax(-1), wanted_soft.softmax(-1), reduction="sum")
        return config.teacher_weight * distance + (1 - config.teacher_weight) * module.loss_of(logits, targets)
