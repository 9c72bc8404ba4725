"""What the published encoders share, when they are read and when a classifier is written as one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych.data.tokenizer import Tokenizer
from triptych.errors import listing, require
from triptych.inference.forms import fold_embedding_scale, tabulate_positions
from triptych.inference.published import DRAFT, Draft, Published
from triptych.inference.vocabulary import read_tokenizer, write_tokenizer
from triptych.inference.weights import Reading
from triptych.nn.tokens import ControlTokens
from triptych.tasks.classification.classes import publish_classes, published_classes
from triptych.tasks.documents.model import SEGMENT, DocumentDescription

_UNFRAMED = "triptych_unframed"
"""Marks a tokenizer that does not put both a start and an end token around a text."""
MEAN_BLOCK = "triptych_mean_block"
"""Marks a model whose last block only takes the mean."""
_SMALL, _HEAVY = 2.0**-12, 2.0**24
_FRAMES = (("[PAD]", "[CLS]", "[SEP]"), ("<pad>", "<s>", "</s>"))


def describe_documents(model: Published, max_length: int) -> tuple[DocumentDescription, Tokenizer]:
    tokenizer, special = read_tokenizer(model, r"\[(PAD|UNK|CLS|SEP|MASK)\]|<(pad|unk|s|/s|mask)>")
    names = next((frame for frame in _FRAMES if set(frame) <= set(special)), ())
    require(names, f"{model.name}: its tokenizer lacks [PAD], [CLS] or [SEP].")
    pad, start, end = (special[name] for name in names)
    require(
        not model.config.get(_UNFRAMED) or model.name == DRAFT,
        f"{model.name} was exported for transformers from a model with its own vocabulary: open its run instead.",
    )
    description = DocumentDescription(
        vocabulary_size=len(tokenizer),
        max_length=max_length,
        long_documents="truncate",
        text_columns=[],
        classes=published_classes(model),
        control=ControlTokens(
            pad, start, end, frame_documents=True, separators=1 + model.config["model_type"].endswith("roberta")
        ),
    )
    return description, tokenizer


def publish_documents(draft: Draft) -> dict[str, Any]:
    """Adds the tokenizer, and gives the options of config.json that every encoder has."""
    data, is_framed = draft.description, draft.description.control.frame_documents
    adds_cls = draft.config.pooling == "cls" and not is_framed
    fold_embedding_scale(draft)
    tabulate_positions(draft, data.max_length + adds_cls)
    draft.change(segments=SEGMENT in draft.weights)
    inputs = ["input_ids", *["token_type_ids"] * draft.config.segments, "attention_mask"]
    settings = {"model_max_length": data.max_length + adds_cls, "model_input_names": inputs}
    write_tokenizer(draft, start=is_framed or adds_cls, end=is_framed, strip=True, **settings)
    if data.pair_column:
        draft.caveats.append('It reads pairs: give a pipeline {"text": ..., "text_pair": ...}.')
    if len(data.text_columns) > 1:
        draft.caveats.append(
            f"Join the columns {listing(data.text_columns)} into one text, with a line feed between them."
        )
    if data.long_documents != "truncate":
        draft.caveats.append(
            f"transformers reads only the start of a text of over {data.max_length:,} tokens, where this model's "
            f"data.long_documents is {data.long_documents}."
        )
    return (
        publish_classes(draft)
        | ({} if is_framed else {_UNFRAMED: True})
        | {"max_position_embeddings": data.max_length + adds_cls}
    )


def pool_in_a_block(draft: Draft) -> dict[str, Any]:
    """Turns mean pooling into one more post-norm block, whose output at the first token is the mean.

    Its attention has no scores, and so averages. Two things stand in the way. The skip connection adds the token
    itself, which is outweighed 2²⁴ times. And a norm would lose the mean's length, but is linear for inputs that are
    far below its epsilon.
    """
    core, weights = draft.config.core, draft.weights
    if draft.config.pooling != "mean" or core.norm_placement != "post" or core.norm != "layer" or not core.bias:
        return {}
    last, added = (f"encoder.blocks.{layer}." for layer in (core.layers - 1, core.layers))
    own = {name.removeprefix(last): value for name, value in weights.items() if name.startswith(last)}
    needed = {"feedforward.norm.bias", "self_attention.sublayer.value.weight"}
    if core.attention_width != core.width or not needed <= own.keys():
        return {}
    block = {name: torch.zeros_like(value) for name, value in own.items()}
    root = torch.full([core.width], core.norm_epsilon**0.5)
    weights[f"{last}feedforward.norm.weight"] = root * _SMALL / _HEAVY
    weights[f"{last}feedforward.norm.bias"] = torch.zeros(core.width)
    block |= {
        "self_attention.sublayer.value.weight": torch.eye(core.width) * _HEAVY**0.5,
        "self_attention.sublayer.output.weight": torch.eye(core.width) * _HEAVY**0.5,
        "self_attention.norm.weight": root,
        "feedforward.norm.weight": own["feedforward.norm.weight"] / _SMALL,
        "feedforward.norm.bias": own["feedforward.norm.bias"],
    }
    weights |= {added + name: value for name, value in block.items()}
    draft.change(pooling="cls", core=replace(core, layers=core.layers + 1))
    draft.caveats.append(
        "This family's classifier reads the first token, so the export has one more layer, which takes the mean. "
        "Run it in float32 or bfloat16, never in float16, and train it further in Triptych only."
    )
    return {MEAN_BLOCK: True}


def undo_mean_block(weights: Reading, names: Mapping[str, str], last: str, added: str) -> None:
    """Takes the block of `pool_in_a_block` out again, since no training would leave it working.

    `names` are a block's published ones, `last` is our prefix of the block before it, and `added` is its own.
    """
    norm, value = (added + names[part] for part in ("feedforward.norm", "self_attention.sublayer.value"))

    def read(scale: Tensor, shift: Tensor, matrix: Tensor) -> list[Tensor]:
        is_intact = matrix.equal(torch.eye(len(matrix)) * _HEAVY**0.5)
        require(is_intact, "This model has a layer past its last, which is not the one that takes an export's mean.")
        return [scale * _SMALL, shift]

    if f"{value}.weight" in weights:
        ours = [f"{last}feedforward.norm.{part}" for part in ("weight", "bias")]
        weights.link(ours, [f"{norm}.weight", f"{norm}.bias", f"{value}.weight"], read, read)
        weights.drop(f"{re.escape(added)}.*")
