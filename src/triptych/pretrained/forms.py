"""Rewrites a model into an equivalent form that a published family can express."""

from triptych.core.positions import AbsolutePositions
from triptych.pretrained.published import Draft

TOKENS, POSITIONS = "embedding.tokens.weight", "embedding.positions.table"


def fold_embedding_scale(draft: Draft) -> None:
    """Multiplies the embedding scale into the table. A tied output layer is untied, and keeps the old table."""
    if not draft.config.scale_embeddings:
        return
    if getattr(draft.config, "tie_embeddings", False):
        draft.weights["output.weight"] = draft.weights[TOKENS]
        draft.change(tie_embeddings=False)
    draft.weights[TOKENS] = draft.weights[TOKENS] * draft.config.core.width**0.5
    draft.change(scale_embeddings=False)


def tabulate_positions(draft: Draft, *shape: int) -> None:
    """Replaces sinusoidal positions, or none at all, by an equivalent learned table of this shape."""
    core = draft.config.core
    if core.positions in ("sinusoidal", "none"):
        draft.weights[POSITIONS] = AbsolutePositions(core, shape).table * (core.positions == "sinusoidal")
        draft.change_core(positions="learned")
