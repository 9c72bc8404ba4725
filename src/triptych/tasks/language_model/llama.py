"""Llama (Touvron et al., 2023), with Qwen2 and Qwen3, as language models."""

from functools import partial
from typing import Any

from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.export.tokenizer_export import write_tokenizer
from triptych.pretrained.forms import fold_embedding_scale
from triptych.pretrained.generation import GENERATION_FILE, generation_file
from triptych.pretrained.published import Draft, Family, Published, published_activation
from triptych.pretrained.rotary import read_rotary, rotary_options
from triptych.pretrained.weights import Weights
from triptych.tasks.language_model.model import LanguageModelConfig, LanguageModelDescription
from triptych.tasks.language_model.published import describe_language_model

_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu_exact", "gelu_pytorch_tanh": "geglu"}
_NORMS = {"self_attention.norm": "input_layernorm", "feedforward.norm": "post_attention_layernorm"}
_HEAD_NORM_EPSILON = 1e-6


def _describe(model: Published) -> tuple[LanguageModelConfig, LanguageModelDescription, Tokenizer]:
    theirs, kind = model.config, model.config["model_type"]
    heads, bias = theirs["num_attention_heads"], kind == "llama" and theirs.get("mlp_bias", False)
    if kind != "qwen2":
        model.require_options({"attention_bias": bias})
    if kind == "qwen3":
        model.require_options({"rms_norm_eps": _HEAD_NORM_EPSILON})
    head_width = theirs.get("head_dim") or (128 if kind == "qwen3" else theirs["hidden_size"] // heads)
    core = CoreConfig(
        width=theirs["hidden_size"],
        heads=heads,
        attention_width=heads * head_width,
        key_value_heads=theirs.get("num_key_value_heads"),
        layers=theirs["num_hidden_layers"],
        feedforward=theirs["intermediate_size"],
        activation=model.activation("hidden_act", "silu", _ACTIVATIONS),
        norm="rms",
        norm_epsilon=theirs.get("rms_norm_eps", 1e-6),
        bias=bias,
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
        **read_rotary(model),
    )
    description, tokenizer = describe_language_model(model, theirs["max_position_embeddings"])
    is_tied = theirs.get("tie_word_embeddings", False)
    return LanguageModelConfig(core=core, scale_embeddings=False, tie_embeddings=is_tied), description, tokenizer


def _convert(weights: Weights, config: LanguageModelConfig, _data: LanguageModelDescription) -> None:
    core, output = config.core, {} if config.tie_embeddings else {"output": "lm_head"}
    weights.move({"embedding.tokens": "embed_tokens", "decoder.norm": "norm"} | output, bias=False)
    for layer in range(core.layers):
        ours, theirs = f"decoder.blocks.{layer}.", f"layers.{layer}."
        attention, feedforward = (
            (f"{ours}self_attention.sublayer.", f"{theirs}self_attn."),
            f"{ours}feedforward.sublayer.",
        )
        weights.move(_NORMS, ours, theirs, bias=False)
        weights.move(
            {"query": "q_proj", "key": "k_proj", "value": "v_proj"}, *attention, bias=core.bias or core.qkv_bias
        )
        weights.move({"output": "o_proj"}, *attention, bias=core.bias)
        weights.move({"query_norm": "q_norm", "key_norm": "k_norm"} if core.qk_norm else {}, *attention, bias=False)
        weights.move({"output": "down_proj"}, feedforward, f"{theirs}mlp.", bias=core.bias)
        for part in ("weight", "bias")[: 1 + core.bias]:
            weights.pair(f"{feedforward}input.{part}", [f"{theirs}mlp.{half}_proj.{part}" for half in ("gate", "up")])
    weights.drop_copies("embed_tokens.weight", "lm_head.weight")
    weights.drop(r".*rotary_emb\.inv_freq")


def _publish(kind: str, draft: Draft) -> dict[str, Any]:
    fold_embedding_scale(draft)
    core, data = draft.config.core, draft.description
    write_tokenizer(draft, start=data.control.frame_documents, end=False, padding_side="left")
    draft.files[GENERATION_FILE] = generation_file(data)
    return {
        "hidden_size": core.width,
        "num_attention_heads": core.heads,
        "head_dim": core.head_width,
        "num_key_value_heads": core.key_value_heads,
        "num_hidden_layers": core.layers,
        "intermediate_size": core.feedforward,
        "hidden_act": published_activation(core.activation, _ACTIVATIONS),
        "rms_norm_eps": _HEAD_NORM_EPSILON if kind == "qwen3" else core.norm_epsilon,
        "max_position_embeddings": data.max_length,
        "tie_word_embeddings": draft.config.tie_embeddings,
        **rotary_options(core),
        **({"attention_bias": core.bias, "mlp_bias": core.bias} if kind == "llama" else {}),
    }


LLAMA, QWEN2, QWEN3 = (
    Family(
        [f"{name}Model", f"{name}ForCausalLM"],
        {"use_sliding_window": False, "rope_interleaved": False},
        _describe,
        _convert,
        partial(_publish, name.lower()),
        "model.",
        imposes_tokenizer=name == "Qwen2",
    )
    for name in ("Llama", "Qwen2", "Qwen3")
)
