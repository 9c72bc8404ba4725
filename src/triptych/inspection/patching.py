"""Activation patching measures how much of the clean input's answer returns when one activation is copied from it."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych._support.hardware import full_precision
from triptych.errors import listing, require
from triptych.inspection.activations import intervening, named_blocks
from triptych.inspection.layer_tables import as_lists, by_layer
from triptych.models.answers import Answers, Contrast
from triptych.models.predictor import Predictor
from triptych.models.subjects import Labels, Subject

logger = logging.getLogger(__name__)

PARTS = {
    "residual": ("residual_pre",),
    "attention": ("attention", "cross_attention"),
    "feedforward": ("feedforward",),
    "heads": ("heads", "cross_heads"),
}
MOST_COLUMNS, MOST_REGIONS_ACROSS = 32, 4
_TOKENS_AT_ONCE = 1024
_LEAST_GAP, _SMALL_GAP = 1e-4, 0.1


@dataclass(frozen=True)
class Restored:
    """Holds the results for one kind of activation, which is patched in one layer and column at a time."""

    columns: list[str]
    positions: list[list[int]] | None
    """Lists the indices of each column's tokens. It is None for heads, which are patched at every position."""
    shares: Tensor
    """In this (layers, columns) table, 0 is the changed input's result, 1 the clean input's, and NaN a missing cell."""


@dataclass(frozen=True)
class Patching:
    contrast: Contrast
    clean: float
    changed: float
    restored: dict[str, Restored]
    """Holds a table for each kind of activation, under a name such as decoder.*.heads."""
    pixels: np.ndarray | None = None
    grid: tuple[int, int] | None = None
    cut: str = ""

    def report(self) -> dict[str, Any]:
        """Returns what `triptych patch --json` prints."""
        answer, against = self.contrast.names
        tables = {
            name: {"columns": table.columns, "positions": table.positions, "shares": as_lists(table.shares)}
            for name, table in self.restored.items()
        }
        ends = {"clean": self.clean, "changed": self.changed}
        return {"answer": answer, "against": against, **ends, "restored": tables, "cut": self.cut or None}


def patch_activations(
    predictor: Predictor,
    clean: Subject,
    changed: Subject,
    *,
    answer: str | None = None,
    against: str | None = None,
    parts: Collection[str] = tuple(PARTS),
    span: int | None = None,
) -> Patching:
    """Runs the changed input once for each activation, with that one as it was on the clean input."""
    require(parts and set(parts) <= set(PARTS), f"The parts are {listing(PARTS)}, and not {listing(parts) or 'none'}.")
    require(span is None or span >= 1, f"span must be at least 1, not {span}.")
    require(span is None or set(parts) != {"heads"}, "span groups positions, and heads are patched at all of them.")
    _require_aligned(clean, changed)
    if cut := clean.cut or changed.cut:
        logger.warning(cut)
    network, answers, blocks = predictor.network, predictor.answers or Answers(), named_blocks(predictor.network)
    wanted = {name for part in parts for name in PARTS[part]}
    given = [subject.inputs_on(predictor.device) for subject in (clean, changed)]
    rows = max(1, _TOKENS_AT_ONCE // sum(len(queries) for queries, _ in clean.axes.values()))
    with torch.no_grad(), full_precision(predictor.device):
        with intervening(network, "*") as seen:
            logits = predictor.checked(torch.cat([answers.logits(network, inputs) for inputs in given]))
        require(all(len(calls) == 2 for calls in seen.values()), "Patching needs a network that runs each block once.")
        contrast = _contrast(answers, logits, answer, against)
        high, low = contrast(logits).tolist()
        require(abs(high - low) > _LEAST_GAP, f"The two inputs do not differ in {contrast}, so nothing is restored.")
        if abs(high - low) < _SMALL_GAP or (high < low and answers.compete):
            logger.warning(f"The shares may mislead: {contrast} is {high:.3g} when clean, and {low:.3g} when changed.")

        def restore(name: str, masks: Tensor) -> Tensor:
            """Patches the activation once for each row of `masks`, which is (columns, heads or tokens)."""
            source, own = seen[name]
            masks = masks[:, : source.shape[1]].to(source.device)  # A classifier's last layer may keep CLS alone.
            shares = torch.zeros(len(masks))
            # Where the two inputs' activations are equal, as before a prompt's first change, there is nothing to run.
            matters = (masks & (source != own).flatten(2).any(2)).any(1).nonzero()[:, 0]
            if not len(matters):
                return shares
            for batch in matters.split(rows):
                where = masks[batch].view(len(batch), -1, *[1] * (source.ndim - 2))
                with intervening(network, replace={name: partial(_mixed, source, where)}):
                    patched = answers.logits(network, [x.expand(len(batch), *x.shape[1:]) for x in given[1]])
                shares[batch.cpu()] = ((contrast(patched) - low) / (high - low)).float().cpu()
            return shares

        found, axes = defaultdict[str, dict[int, Tensor]](dict), {}
        names = [name for name in seen if name.rpartition(".")[2] in wanted]
        require(names, "This model's mixers have no module `step`, so they have no heads to patch.")
        logger.info(f"Patching {len(names)} activations, a position or a head at a time.")
        for name in names:
            block, _, part = name.rpartition(".")
            stack, _, layer = block.rpartition(".")
            table, kind = f"{stack}.*.{part}", blocks[block].kind
            if part.endswith("heads"):
                masks = torch.eye(seen[name][0].shape[1], dtype=torch.bool)
            else:
                columns, positions = axes[table] = _columns(clean.axes[kind][0], changed.axes[kind][0], clean, span)
                masks = torch.zeros(len(columns), len(clean.axes[kind][0]), dtype=torch.bool)
                for mask, own in zip(masks, positions, strict=True):
                    mask[own] = True
            found[table][int(layer)] = restore(name, masks)
    restored = {}
    for table, layers in found.items():
        shares = by_layer(layers)
        names, places = axes.get(table, (list(map(str, range(shares.shape[1]))), None))
        restored[table] = Restored(names, places, shares)
    return Patching(contrast, high, low, restored, clean.pixels, clean.grid, cut)


def _mixed(source: Tensor, where: Tensor, activation: Tensor) -> Tensor:
    return torch.where(where, source, activation)


def _require_aligned(clean: Subject, changed: Subject) -> None:
    for kind, (labels, _) in clean.axes.items():
        ours, theirs = labels.texts, changed.axes[kind][0].texts
        first = next((n for n, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
        require(
            len(ours) == len(theirs),
            f"Patching matches tokens by position, and these inputs have {len(ours):,} and {len(theirs):,}. From token "
            f"{first} they are {'|'.join(ours[first : first + 6])} and {'|'.join(theirs[first : first + 6])}.",
        )
    is_same = all(map(torch.equal, clean.inputs, changed.inputs))
    require(
        not is_same, f"The two inputs are the same one in the tokens or pixels that are patched. {clean.cut}".strip()
    )


def _contrast(answers: Answers, logits: Tensor, answer: str | None, against: str | None) -> Contrast:
    """Chooses the logits to compare. By default they are those of the clean input's answer and the changed one's."""
    clean, changed = logits
    usual = int(clean.argmax() if answers.compete else (clean - changed).abs().argmax())
    chosen = usual if answer is None else answers.likeliest(answer, clean)
    if against is not None:
        return Contrast(answers, chosen, answers.likeliest(against, changed))
    if answers.compete and int(changed.argmax()) != chosen:
        return Contrast(answers, chosen, int(changed.argmax()))
    if answers.compete and answer is None:
        logger.warning(f"Both inputs give {answers.name(chosen)!r}. To follow others, give --answer and --against.")
    return Contrast(answers, chosen)


def _columns(clean: Labels, changed: Labels, subject: Subject, span: int | None) -> tuple[list[str], list[list[int]]]:
    """Returns the names and positions of the runs of tokens, or squares of patches, that are patched together."""
    if subject.grid:
        height, width = subject.grid
        first, side = len(clean) - height * width, span or math.ceil(width / MOST_REGIONS_ACROSS)
        bands = (torch.arange(first, len(clean)).view(height, width)).split(side)
        regions = [square.flatten().tolist() for band in bands for square in band.split(side, 1)]
        names = [*clean.texts[:first], *(f"region {number}" for number in range(len(regions)))]
        return names, [*([place] for place in range(first)), *regions]
    size = span or math.ceil(len(clean) / MOST_COLUMNS)
    groups = [list(range(start, min(start + size, len(clean)))) for start in range(0, len(clean), size)]
    sides = [[" ".join(texts[g[0] : g[-1] + 1]) for g in groups] for texts in (clean.texts, changed.texts)]
    return [ours if ours == theirs else f"{ours} → {theirs}" for ours, theirs in zip(*sides, strict=True)], groups
