"""ModernBERT (Warner et al., 2024), as a document classifier."""

from typing import Any

import torch

from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.errors import require
from triptych.pretrained.published import Draft, Family, Published, published_activation
from triptych.pretrained.weights import Weights
from triptych.tasks.documents.config import DocumentClassifierConfig
from triptych.tasks.documents.model import DocumentDescription
from triptych.tasks.documents.published import describe_documents, publish_documents
from triptych.tasks.documents.sentences import read_sentence_settings, step_weights

_ACTIVATIONS = {"gelu": "geglu_exact", "gelu_pytorch_tanh": "geglu", "silu": "swiglu"}
_HEAD_ACTIVATIONS = {name: name for name in ("gelu", "relu", "tanh")}
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _describe(model: Published) -> tuple[DocumentClassifierConfig, DocumentDescription, Tokenizer]:
    theirs, layers = model.config, model.config["num_hidden_layers"]
    model.require_options({"mlp_bias": theirs.get("attention_bias", False)})
    every = theirs.get("global_attn_every_n_layers", 3)
    kinds = theirs.get("layer_types") or [_LOCAL if layer % every else _GLOBAL for layer in range(layers)]
    bases = {_GLOBAL: theirs.get("global_rope_theta", 160_000), _LOCAL: theirs.get("local_rope_theta", 10_000)}
    for kind, rotary in (theirs.get("rope_parameters") or {}).items():
        require(rotary.get("rope_type", "default") == "default", f"{model.name}: Triptych cannot scale its rope.")
        bases[kind] = rotary.get("rope_theta", bases[kind])
    core = CoreConfig(
        width=theirs["hidden_size"],
        heads=theirs["num_attention_heads"],
        layers=layers,
        feedforward=theirs["intermediate_size"],
        positions="rotary",
        rotary_base=[float(bases[kind]) for kind in kinds],
        window=[theirs.get("local_attention", 128) // 2 if kind == _LOCAL else None for kind in kinds],
        activation=model.activation("hidden_activation", "gelu", _ACTIVATIONS),
        norm_epsilon=theirs.get("norm_eps", 1e-5),
        norm_bias=theirs.get("norm_bias", False),
        first_norm=False,
        bias=theirs.get("attention_bias", False),
    )
    sentences = read_sentence_settings(model)
    config = DocumentClassifierConfig(
        core=core,
        scale_embeddings=False,
        embedding_norm=True,
        pooling=sentences.pooling or theirs.get("classifier_pooling", "cls"),
        global_cls=False,
        segments=False,
        head_norm="last",
        head_activation=model.activation("classifier_activation", "gelu", _HEAD_ACTIVATIONS),
    )
    return config, *describe_documents(model, sentences, theirs["max_position_embeddings"])


def _convert(weights: Weights, config: DocumentClassifierConfig, data: DocumentDescription) -> None:
    core, norms = config.core, {"embedding.norm": "embeddings.norm", "encoder.norm": "final_norm"}
    weights.move({"embedding.tokens": "embeddings.tok_embeddings"}, bias=False)
    for layer in range(core.layers):
        ours, theirs = f"encoder.blocks.{layer}.", f"layers.{layer}."
        norms[f"{ours}feedforward.norm"] = f"{theirs}mlp_norm"
        if layer:
            norms[f"{ours}self_attention.norm"] = f"{theirs}attn_norm"
        for part in ("weight", "bias")[: 1 + core.bias]:
            three = [f"{ours}self_attention.sublayer.{name}.{part}" for name in ("query", "key", "value")]
            weights.pair(three, f"{theirs}attn.Wqkv.{part}")
        weights.move({"self_attention.sublayer.output": "attn.Wo"}, ours, theirs, bias=core.bias)
        weights.move({"input": "Wi", "output": "Wo"}, f"{ours}feedforward.sublayer.", f"{theirs}mlp.", bias=core.bias)
    if data.classes or "head.dense.weight" in weights:
        norms["head.last_norm"] = "head.norm"
        weights.move({"head.hidden": "head.dense"}, bias="head.dense.bias" in weights)
        if "head.dense.bias" not in weights:
            weights.pair("head.hidden.bias", "head.norm.weight", torch.zeros_like)
    weights.move(norms, bias=core.norm_bias)
    if data.classes:
        weights.move({"head.output": "classifier"})
    weights.drop(r"decoder\.(weight|bias)")  # Only pre-training uses this head.


def _publish(draft: Draft) -> dict[str, Any]:
    options, config, control = publish_documents(draft), draft.config, draft.description.control
    if config.pooling == "mean":
        draft.change(global_cls=False)
    core = config.core
    layers = {_LOCAL if own.window else _GLOBAL: own for own in map(core.at_layer, range(core.layers))}
    bases = {kind: layers.get(kind, core.at_layer(0)).rotary_base or 10_000.0 for kind in (_GLOBAL, _LOCAL)}
    kinds = [_LOCAL if core.at_layer(layer).window else _GLOBAL for layer in range(core.layers)]
    return options | {
        "hidden_size": core.width,
        "num_attention_heads": core.heads,
        "num_hidden_layers": core.layers,
        "intermediate_size": core.feedforward,
        "hidden_activation": published_activation(core.activation, _ACTIVATIONS),
        "layer_types": kinds,
        "local_attention": 2 * layers[_LOCAL].window if _LOCAL in layers else 128,
        "global_rope_theta": bases[_GLOBAL],
        "local_rope_theta": bases[_LOCAL],
        "norm_eps": core.norm_epsilon,
        "norm_bias": core.norm_bias,
        "attention_bias": core.bias,
        "mlp_bias": core.bias,
        "classifier_pooling": config.pooling,
        "classifier_activation": config.head_activation,
        "classifier_bias": True,
        "cls_token_id": control.start,
        "sep_token_id": control.end,
    }


MODERNBERT = Family(
    ["ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification"],
    {"rope_scaling": None},
    _describe,
    _convert,
    _publish,
    "model.",
    step_weights,
)
