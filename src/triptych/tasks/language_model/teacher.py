"""A language model's teacher, which sees no more of a window than its student does."""

from typing import Any, cast

from torch import Tensor

from triptych.data.loader import Batch
from triptych.training.teacher import TokenTeacher


class LanguageTeacher(TokenTeacher):
    def loss(self, module: Any, batch: Batch) -> Tensor:
        if module.config.separate_documents:
            cast(Any, self.network).boundary = module.description.first_token
        return super().loss(module, batch)
