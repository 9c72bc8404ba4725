"""BERT (Devlin et al., 2019), DistilBERT (Sanh et al., 2019), RoBERTa (Liu et al., 2019) and XLM-R, as classifiers."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.pretrained.forms import POSITIONS
from triptych.pretrained.published import DRAFT, Draft, Family, Published, published_activation
from triptych.pretrained.weights import Reading, Weights
from triptych.tasks.documents.config import DocumentClassifierConfig
from triptych.tasks.documents.model import SEGMENT, DocumentDescription
from triptych.tasks.documents.published import (
    MEAN_BLOCK,
    describe_documents,
    pool_in_a_block,
    publish_documents,
    undo_mean_block,
)
from triptych.tasks.documents.sentences import read_sentence_settings, step_weights

_BERT_BLOCK = {
    "self_attention.sublayer.query": "attention.self.query",
    "self_attention.sublayer.key": "attention.self.key",
    "self_attention.sublayer.value": "attention.self.value",
    "self_attention.sublayer.output": "attention.output.dense",
    "self_attention.norm": "attention.output.LayerNorm",
    "feedforward.sublayer.input": "intermediate.dense",
    "feedforward.sublayer.output": "output.dense",
    "feedforward.norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    "self_attention.sublayer.query": "attention.q_lin",
    "self_attention.sublayer.key": "attention.k_lin",
    "self_attention.sublayer.value": "attention.v_lin",
    "self_attention.sublayer.output": "attention.out_lin",
    "self_attention.norm": "sa_layer_norm",
    "feedforward.sublayer.input": "ffn.lin1",
    "feedforward.sublayer.output": "ffn.lin2",
    "feedforward.norm": "output_layer_norm",
}

_BERT_SIZES = {
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "layers": "num_hidden_layers",
    "feedforward": "intermediate_size",
}
_DISTILBERT_SIZES = {"width": "dim", "heads": "n_heads", "layers": "n_layers", "feedforward": "hidden_dim"}
_EPSILON = 1e-12
_PRETRAINING_HEADS = r"cls\.(predictions|seq_relationship)\..*|vocab_(transform|layer_norm|projector)\..*|lm_head\..*"


def _skipped_positions(kind: str, pad: int) -> int:
    """RoBERTa counts positions from past its padding id."""
    return pad + 1 if kind.endswith("roberta") else 0


def _describe(model: Published) -> tuple[DocumentClassifierConfig, DocumentDescription, Tokenizer]:
    theirs, kind = model.config, model.config["model_type"]
    is_distilled = kind == "distilbert"
    core = CoreConfig(
        **{ours: theirs[name] for ours, name in (_DISTILBERT_SIZES if is_distilled else _BERT_SIZES).items()},
        positions="learned",
        norm_placement="post",
        activation=model.activation("activation" if is_distilled else "hidden_act", "gelu"),
        norm_epsilon=_EPSILON if is_distilled else theirs.get("layer_norm_eps", _EPSILON),
    )
    takes_mean, sentences = bool(theirs.get(MEAN_BLOCK)) and model.name != DRAFT, read_sentence_settings(model)
    config = DocumentClassifierConfig(
        core=replace(core, layers=core.layers - takes_mean),
        scale_embeddings=False,
        embedding_norm=True,
        pooling="mean" if takes_mean else sentences.pooling or "cls",
        head_norm=False,
        head_activation="relu" if is_distilled else "tanh",
        segments=not is_distilled and theirs.get("type_vocab_size", 2) > 1,
    )
    pad = theirs.get("pad_token_id", 1) or 0
    skipped = _skipped_positions(kind, pad)
    positions = theirs["max_position_embeddings"] - skipped
    return config, *describe_documents(model, sentences, positions, pad if skipped else None)


def _convert(kind: str, weights: Weights, config: DocumentClassifierConfig, data: DocumentDescription) -> None:
    weights.move({"embedding.tokens": "embeddings.word_embeddings"}, bias=False)
    weights.move({"embedding.norm": "embeddings.LayerNorm"})
    positions, skipped = "embeddings.position_embeddings.weight", _skipped_positions(kind, data.control.pad)
    if kind == "distilbert":
        weights.pair(POSITIONS, positions)
        block, blocks, head = _DISTILBERT_BLOCK, "transformer.layer", ("pre_classifier", "classifier")
    else:
        # Here the first segment's vector is added to every position's, and the second is stored relative to it.
        count = 1 + bool(config.segments)
        weights.link(
            [POSITIONS, SEGMENT][:count],
            [positions, "embeddings.token_type_embeddings.weight"],
            lambda table, rows: [table[skipped:] + rows[0], *(rows[1:count] - rows[0])],
            lambda table, *second: [F.pad(table, (0, 0, skipped, 0)), torch.stack([0 * table[0], *second])],
        )
        block, blocks = _BERT_BLOCK, "encoder.layer"
        head = ("classifier.dense", "classifier.out_proj") if skipped else ("pooler.dense", "classifier")
    for layer in range(config.core.layers):
        weights.move(block, f"encoder.blocks.{layer}.", f"{blocks}.{layer}.")
    if config.pooling == "mean" and isinstance(weights, Reading):
        layers = config.core.layers
        undo_mean_block(weights, block, f"encoder.blocks.{layers - 1}.", f"{blocks}.{layers}.")
    if data.classes or f"{head[0]}.weight" in weights:
        weights.move({"head.hidden": head[0]})
    if data.classes:
        weights.move({"head.output": head[1]})
    weights.drop(rf"embeddings\.position_ids|pooler\.dense\..*|{_PRETRAINING_HEADS}")


def _publish(kind: str, draft: Draft) -> dict[str, Any]:
    options = publish_documents(draft) | pool_in_a_block(draft)
    core, activation = draft.config.core, published_activation(draft.config.core.activation)
    options["max_position_embeddings"] += _skipped_positions(kind, draft.description.control.pad)
    if kind == "distilbert":
        return (
            options
            | {name: getattr(core, ours) for ours, name in _DISTILBERT_SIZES.items()}
            | {"activation": activation}
        )
    options |= {name: getattr(core, ours) for ours, name in _BERT_SIZES.items()}
    return options | {
        "hidden_act": activation,
        "layer_norm_eps": core.norm_epsilon,
        "type_vocab_size": 1 + draft.config.segments,
    }


def _family(kind: str, name: str, backbone: str) -> Family:
    heads = ["Model", "ForMaskedLM", *["ForPreTraining"] * (kind == "bert"), "ForSequenceClassification"]
    supported = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
    convert, publish = partial(_convert, kind), partial(_publish, kind)
    return Family([name + head for head in heads], supported, _describe, convert, publish, backbone, step_weights)


BERT, DISTILBERT = _family("bert", "Bert", "bert."), _family("distilbert", "DistilBert", "distilbert.")
ROBERTA, XLM_ROBERTA = _family("roberta", "Roberta", "roberta."), _family("xlm-roberta", "XLMRoberta", "roberta.")
