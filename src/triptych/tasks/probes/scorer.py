"""Scoring a probe at each length."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from triptych.data.reader import Example
from triptych.evaluation.scorer import LOSS, Metric, Scorer
from triptych.tasks.probes.predictor import ProbeDescription, ProbePredictor
from triptych.tasks.probes.problems import NO_ANSWER


class ProbeRecord(NamedTuple):
    length: int
    answers: int
    right: int
    loss: float


class ProbeScorer(Scorer[ProbePredictor, ProbeRecord]):
    """`accuracy` and the loss are at the trained length, so longer examples play no part in choosing a model."""

    metrics = (Metric("accuracy", higher_is_better=True), LOSS)

    @classmethod
    def metrics_for(cls, description: ProbeDescription) -> Sequence[Metric]:
        names, unit = description.probe.accuracies, description.probe.unit
        chance = 1 / description.symbols
        return [*(Metric(names[n], higher_is_better=True, chance=chance, length=(n, unit)) for n in names), LOSS]

    def records(self, examples: list[Example]) -> list[ProbeRecord]:
        probe = self.predictor.description.probe
        sequences = [self.predictor.encode(example.input) for example in examples]
        logits = torch.cat(self.predictor.logits(sequences, self.batch_size))
        answers = torch.from_numpy(np.concatenate(list(map(probe.scored, sequences))))
        losses = F.cross_entropy(logits, answers, ignore_index=NO_ANSWER, reduction="none")
        owners = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
        by_token = answers != NO_ANSWER, logits.argmax(-1) == answers, losses
        sums = (np.bincount(owners, values.numpy(), len(sequences)).tolist() for values in by_token)
        return [
            ProbeRecord(probe.length_of(tokens), int(asked), int(right), loss)
            for tokens, asked, right, loss in zip(sequences, *sums, strict=True)
        ]

    def score(self, records: Sequence[ProbeRecord]) -> dict[str, float]:
        probe, table, scores = self.predictor.description.probe, np.array(records), dict[str, float]()
        for length, name in probe.accuracies.items():
            _, answers, right, loss = table[table[:, 0] == length].sum(0).tolist()
            if answers:
                accuracy = math.nan if math.isnan(loss) else right / answers  # The argmax of NaNs means nothing.
                scores |= {name: accuracy} | ({LOSS.name: loss / answers} if length == probe.length else {})
        return scores
