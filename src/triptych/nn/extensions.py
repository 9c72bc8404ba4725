"""Finds the best continuations of each sentence's hypotheses: with torch, or on a CPU in one pass of a kernel."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import Variable, loop, when
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.values import Value, where
from triptych.core.kernels.fused import suits_kernel

_BLOCK, _LANES = 64, 16
_MOST_FOR_KERNEL = 32
"""The kernel keeps its best by insertion, which is slow for many."""


def best_extensions(scores: Tensor, log_probs: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scores of each sentence's best continuations, the rows that they extend, and their tokens.

    `scores` is (sentences, width), and `log_probs` is (sentences · width, vocabulary). A NaN counts as the best.
    """
    (sentences, width), vocabulary = scores.shape, log_probs.shape[1]
    count = min(count, width * vocabulary)
    is_regular = scores.dtype == log_probs.dtype == torch.float32 and len(log_probs) == sentences * width
    if not (is_regular and count <= _MOST_FOR_KERNEL and suits_kernel(scores, log_probs)):
        return _by_blocks(scores, log_probs, count)
    best, places = scores.new_empty(sentences, count), torch.empty(sentences, count, dtype=torch.int64)
    _scan(sentences, width * vocabulary, width, vocabulary, count, scores, log_probs, best, places)
    return best, places // vocabulary, places % vocabulary


def _by_blocks(scores: Tensor, log_probs: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """A maximum costs less than a top-k, so it searches only the `count` vocabulary blocks with the highest maxima."""
    (sentences, width), vocabulary, device = scores.shape, log_probs.shape[1], scores.device
    full_blocks = (vocabulary - 1) // _BLOCK
    blocks, rest = (
        log_probs[:, : full_blocks * _BLOCK].unflatten(1, (full_blocks, _BLOCK)),
        log_probs[:, full_blocks * _BLOCK :],
    )
    peaks = torch.cat([blocks.amax(-1), rest.amax(-1, keepdim=True)], dim=1) + scores.reshape(-1, 1)
    highest = peaks.view(sentences, -1).topk(min(count, width * (full_blocks + 1))).indices
    rows = (highest // (full_blocks + 1) + width * torch.arange(sentences, device=device)[:, None])[..., None]
    places = (highest % (full_blocks + 1) * _BLOCK)[..., None] + torch.arange(_BLOCK, device=device)
    tokens = places.clamp(max=vocabulary - 1)
    totals = (log_probs[rows, tokens] + scores.flatten()[rows]).masked_fill(places >= vocabulary, -torch.inf)
    best, chosen = totals.flatten(1).topk(count)
    return best, rows[..., 0].gather(1, chosen // _BLOCK), tokens.flatten(1).gather(1, chosen)


@Kernel
def _scan(
    items: Iterator[Value],
    width: Value,
    vocabulary: Value,
    count: Value,
    scores: Array,
    log_probs: Array,
    best: Array,
    places: Array,
) -> None:
    """Few totals beat the worst that is kept, so most vectors of them are passed over after one comparison."""
    for sentence in items:
        kept = Variable(count * 0)
        for row in loop(sentence * width, (sentence + 1) * width):
            score = scores[sentence, row - sentence * width].load()
            for start in loop(0, vocabulary, _LANES):
                is_whole = start + _LANES <= vocabulary
                may_enter = Variable(True)
                with when(is_whole & (kept.value == count)):
                    totals = log_probs[row, start].load(_LANES) + score
                    may_enter.value = _beats(totals, best[sentence, count - 1].load()).any()
                with when(may_enter.value):
                    for token in loop(start, where(is_whole, start + _LANES, vocabulary)):
                        total = log_probs[row, token].load() + score
                        _insert(best[sentence], places[sentence], kept, count, total, row * vocabulary + token)


def _beats(total: Value, other: Value) -> Value:
    return ~(total <= other) & (other <= math.inf)


def _insert(best: Array, places: Array, kept: Variable, count: Value, total: Value, place: Value) -> None:
    """Puts a total among the `kept` best, which are in order, if there is room or it beats the last."""
    has_room = kept.value < count
    with when(has_room | _beats(total, best[count - 1].load())):
        kept.value = where(has_room, kept.value + 1, count)
        free = Variable(kept.value - 1)
        for rank in loop(kept.value - 2, -1, -1):
            with when(_beats(total, best[rank].load())):
                best[rank + 1].store(best[rank].load())
                places[rank + 1].store(places[rank].load())
                free.value = rank
        best[free.value].store(total)
        places[free.value].store(place)
