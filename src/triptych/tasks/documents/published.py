"""What the published encoders share, when they are read and when a classifier is written as one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych.data.tokenizer import Tokenizer
from triptych.errors import listing, require
from triptych.export.tokenizer_export import write_tokenizer
from triptych.pretrained.forms import fold_embedding_scale, tabulate_positions
from triptych.pretrained.published import DRAFT, Draft, Published
from triptych.pretrained.vocabulary import read_vocabulary
from triptych.pretrained.weights import Reading
from triptych.tasks.classification.classes import publish_classes, published_classes
from triptych.tasks.documents.model import SEGMENT, DocumentDescription
from triptych.tasks.documents.sentences import SentenceSettings

_UNFRAMED = "triptych_unframed"
"""This key of config.json marks a tokenizer that does not put both a start and an end token around a text."""
MEAN_BLOCK = "triptych_mean_block"
"""This key of config.json marks a model whose last block only takes the mean."""
_SMALL, _HEAVY = 2.0**-12, 2.0**24
_PROMPT = "triptych_prompt"


def describe_documents(
    model: Published, sentences: SentenceSettings, positions: int, pad: int | None = None
) -> tuple[DocumentDescription, Tokenizer]:
    """Reads a published encoder's description and tokenizer. `pad` is given if positions count from that id."""
    require(
        not model.config.get(_UNFRAMED) or model.name == DRAFT,
        f"{model.name} was exported for transformers from a model with its own vocabulary: open its run instead.",
    )
    control = r"\[(PAD|UNK|CLS|SEP|MASK)\]|<(pad|unk|s|/s|mask)>"
    vocabulary = read_vocabulary(model, control, lowercase=sentences.lowercase)
    tokenizer, template, roles = vocabulary.tokenizer, vocabulary.template, vocabulary.roles
    prompt = sentences.prompt or model.config.get(_PROMPT, "")
    unpooled = 0
    if prompt and not sentences.pools_prompt:
        unpooled = len(template.before) + len(tokenizer.encode([prompt])[0]) + max(0, len(template.after) - 1)
    vocabulary = replace(vocabulary, template=replace(template, prompt=prompt, unpooled=unpooled))
    # The model recognises padding by its id, so that must be an id which no input holds.
    choices = [roles.get("pad"), *map(tokenizer.find, ("[PAD]", "<pad>")), *roles.values()] if pad is None else [pad]
    free = [own for own in choices if own is not None and own not in {*template.tokens, roles.get("unk")}]
    require(free, f"{model.name}: its tokenizer has no pad_token that is used for nothing else.")
    start, end = (*template.before, free[0])[0], (*template.between, *template.after, free[0])[0]
    length = min(sentences.length or vocabulary.length or positions, positions)
    description = DocumentDescription(
        vocabulary_size=len(tokenizer),
        max_length=length,
        positions=positions if positions > length else None,
        long_documents="truncate",
        text_columns=[],
        classes=published_classes(model),
        control=vocabulary.control(free[0], start, end, frame_documents=True),
        vector_steps=sentences.steps,
    )
    require(description.room >= 1, f"{model.name} is meant to read {length} tokens, which leaves no room for a text.")
    return description, tokenizer


def publish_documents(draft: Draft) -> dict[str, Any]:
    """Adds the tokenizer, and gives the options of config.json that every encoder has."""
    data, is_framed = draft.description, draft.description.control.frame_documents
    adds_cls = draft.config.pooling == "cls" and not is_framed
    fold_embedding_scale(draft)
    tabulate_positions(draft, data.longest + adds_cls)
    draft.change(segments=SEGMENT in draft.weights)
    inputs = ["input_ids", *["token_type_ids"] * draft.config.segments, "attention_mask"]
    start, length, prompt = is_framed or adds_cls, data.max_length + adds_cls, data.template.prompt
    write_tokenizer(draft, start=start, end=is_framed, length=length, strip=True, model_input_names=inputs)
    require(
        not data.template.unpooled or draft.config.pooling != "mean",
        "This model leaves its prompt out of the mean (include_prompt), and transformers cannot: drop --format.",
    )
    if prompt:
        draft.caveats.append(f"Put {prompt!r} before each text, as Triptych does.")
    if data.pair_column:
        draft.caveats.append('It reads pairs: give a pipeline {"text": ..., "text_pair": ...}.')
    if len(data.text_columns) > 1:
        draft.caveats.append(
            f"Join the columns {listing(data.text_columns)} into one text, with a line feed between them."
        )
    if data.long_documents != "truncate":
        draft.caveats.append(
            f"transformers reads only a part of a text of over {data.max_length:,} tokens, where this model's "
            f"data.long_documents is {data.long_documents}."
        )
    return (
        publish_classes(draft)
        | ({} if is_framed else {_UNFRAMED: True})
        | ({_PROMPT: prompt} if prompt else {})
        | {"max_position_embeddings": data.longest + adds_cls}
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

    `names` maps a block's parts to their published names. `added` is the published prefix of that block, and `last`
    is our prefix of the block before it.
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
