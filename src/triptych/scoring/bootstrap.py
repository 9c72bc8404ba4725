"""95% percentile intervals, over resamplings of the examples."""

import numpy as np
from scipy import sparse
from torch import Tensor

from triptych.scoring.classification import TOP_K

RESAMPLES = 1000
FEWEST_EXAMPLES = 20
"""Below this, resampling gives intervals that are far too narrow."""


def mean_interval(values: np.ndarray) -> list[float]:
    random = np.random.default_rng(0)
    return np.percentile([random.choice(values, len(values)).mean() for _ in range(RESAMPLES)], [2.5, 97.5]).tolist()


def classification_intervals(logits: Tensor, predicted: Tensor, targets: Tensor) -> dict[str, list[float]]:
    # A resample is a weight for each example, so it costs one sparse product, however many classes there are.
    guess, truth = (sparse.csr_array(matrix.numpy()).astype(np.int32).T for matrix in (predicted, targets))
    twice_hits, both = 2 * guess.multiply(truth), guess + truth
    right = (predicted == targets).all(1).numpy()
    in_top = targets.gather(1, logits.topk(min(TOP_K, logits.shape[1])).indices).any(1).numpy()
    random, count = np.random.default_rng(0), len(right)

    def resample() -> dict[str, float]:
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        hits, total = twice_hits @ weights, both @ weights
        return {
            "accuracy": weights[right].sum() / count,
            f"top{TOP_K}_accuracy": weights[in_top].sum() / count,
            "macro_f1": (hits / total.clip(1)).sum() / max(1, np.count_nonzero(total)),
            "micro_f1": hits.sum() / max(1, total.sum()),
        }

    samples = [resample() for _ in range(RESAMPLES)]
    return {name: np.percentile([sample[name] for sample in samples], [2.5, 97.5]).tolist() for name in samples[0]}
