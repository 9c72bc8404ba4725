import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from triptych.data.language import LanguageData
from triptych.data.loading import Batch
from triptych.decoding.sampling import SamplingConfig
from triptych.models.language_model import LanguageModelConfig
from triptych.preprocessing.packing import UNSCORED
from triptych.runs.language_predictor import LanguagePredictor
from triptych.scoring.language import score_losses
from triptych.tasks.single import SingleTask, TaskConfig, sample_positions
from triptych.training.evaluation import Evaluation

_PROMPT_TOKENS, _NEW_TOKENS = 8, 16


@dataclass(frozen=True, kw_only=True)
class LanguageTaskConfig(TaskConfig, LanguageModelConfig):
    """A causal language model and its training."""

    label_smoothing: float = 0.0
    """Share of the target's probability that is spread over all tokens. It raises the perplexity."""


class LanguageTask(SingleTask):
    config_type = LanguageTaskConfig
    data_type = LanguageData
    predictor_type = LanguagePredictor

    @property
    def metric_names(self) -> list[str]:
        return ["perplexity", "loss"]

    def summed_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(
            self.network(batch["inputs"]).flatten(0, 1).float(),
            batch["targets"].flatten(),
            ignore_index=UNSCORED,
            label_smoothing=self.config.label_smoothing,
            reduction="sum",
        )

    def evaluate_batch(self, predictor: LanguagePredictor, batch: Batch, *, final: bool) -> list[Any]:
        return predictor.losses(batch["inputs"])

    def score(self, predictor: LanguagePredictor, rows: np.ndarray, outputs: list[Any]) -> Evaluation:
        assert predictor.tokenizer is not None
        end, windows = predictor.description.control.end, self.data.encoded(rows[sample_positions(len(rows))])["inputs"]
        texts = [_from_a_start(window.tolist(), end) for window in windows]
        cuts = [min(_PROMPT_TOKENS, math.ceil(len(text) / 2)) for text in texts]
        prompts = {number: text[:cut] for number, (text, cut) in enumerate(zip(texts, cuts, strict=True))}
        found = predictor.generate(dict(prompts), SamplingConfig(max_new_tokens=_NEW_TOKENS))
        samples = [
            predictor.tokenizer.decode([prompts[i], texts[i][cut : cut + _NEW_TOKENS], found[i].tokens])
            for i, cut in enumerate(cuts)
        ]
        names = ("input", "expected", "predicted")
        return Evaluation(score_losses(outputs), [dict(zip(names, sample, strict=True)) for sample in samples])


def _from_a_start(window: list[int], separator: int) -> list[int]:
    """The first document that starts in a window or, if none does, the window."""
    text = window[window.index(separator) + 1 :] if separator in window[:-1] else window
    return text[: text.index(separator, 1)] if separator in text[1:] else text
