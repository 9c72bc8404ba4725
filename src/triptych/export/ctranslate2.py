"""Converts the core to CTranslate2: it checks that the engine has each setting, and maps each weight."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triptych.core import CoreConfig, Stack
from triptych.core.parts import build_norm
from triptych.core.positions import LearnedBias
from triptych.errors import InputError, require
from triptych.models.engines import OnEngine, import_engine
from triptych.models.predictor import Predictor
from triptych.nn.embedding import TextEmbedding
from triptych.nn.tokens import Tokens

FOLDER = "ctranslate2"
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}
_GATED = {"swiglu": "SWISH", "geglu": "GELUTanh", "geglu_exact": "GELU"}
_ANY_VALUE = {
    *("width", "heads", "layers", "attention_width", "feedforward", "key_value_heads", "bias", "qkv_bias"),
    *("norm", "norm_epsilon", "norm_bias", "norm_placement", "rotary_scaling", "yarn_length"),
    *("dropout", "attention_dropout", "stochastic_depth", "backend"),
}
"""These settings convert at any value. An unlisted one must be at its default, so a new setting is refused at first."""


class OnCTranslate2(OnEngine):
    engine = "ctranslate2"
    files = (f"{FOLDER}/model.bin", f"{FOLDER}/config.json")

    def open(self, kind: str, workers: int = 1) -> Any:
        """Opens the engine's Translator or Generator, as `kind` says. Workers share the weights and torch's threads."""
        library, threads = import_engine(self.engine, "ctranslate2"), torch.get_num_threads()
        workers = min(workers, threads)
        path = os.fspath(self.folder / FOLDER)
        engine = getattr(library, kind)(path, inter_threads=workers, intra_threads=threads // workers)
        torch.set_num_threads(threads)  # The engine has set OpenMP's number, which torch may share.
        return engine


def named(tokens: Tokens) -> list[str]:
    """Returns token ids as strings, since the engine takes tokens by name and the export names each by its id."""
    return list(map(str, tokens))


def specs() -> Any:
    return import_engine("ctranslate2", "ctranslate2.specs")


def refuse(setting: str, value: object) -> None:
    raise InputError(f"CTranslate2 has no {setting} {value}: export this model without --format.")


def require_convertible(predictor: Predictor[Any, Any, Any], *, has_encoder: bool) -> None:
    core, usual = predictor.config.core, CoreConfig()
    if source := predictor.config.network.source:
        refuse("model.network.source", source)
    is_known = dict.fromkeys(_ANY_VALUE, True) | {
        "activation": core.activation in _ACTIVATIONS | _GATED,
        "positions": core.positions != "alibi" or not has_encoder,
        "qk_norm": not has_encoder and (core.norm_epsilon or 0) <= 1e-5,  # The engine has one epsilon for all.
        "rotary_base": not isinstance(core.rotary_base, list),
        "yarn_factor": core.rotary_scaling == "llama3" and not has_encoder,
    }
    for name in (field.name for field in fields(core)):
        if not is_known.get(name) and (value := getattr(core, name)) != getattr(usual, name):
            where = " in a translator" if has_encoder else ""
            refuse(f"model.core.{name}", f"{getattr(value, 'source', value)}{where}")


def encoder_spec(core: CoreConfig, stack: Stack, embedding: TextEmbedding, max_length: int) -> Any:
    spec = specs().TransformerEncoderSpec(len(stack.blocks), core.heads, **_options(core, embedding))
    _fill_stack(spec, core, stack, embedding, max_length)
    spec.embeddings[0].weight = _array(embedding.tokens.weight)
    return spec


def decoder_spec(core: CoreConfig, network: Any, max_length: int, *, int8: bool) -> Any:
    stack, embedding = network.decoder, network.embedding
    own = {"with_encoder_attention": hasattr(network, "encoder"), "alibi": core.positions == "alibi"}
    spec = specs().TransformerDecoderSpec(len(stack.blocks), core.heads, **_options(core, embedding), **own)
    _fill_stack(spec, core, stack, embedding, max_length)
    spec.embeddings.weight, spec.projection.weight = _array(embedding.tokens.weight), _array(network.output_table)
    if (bias := getattr(network, "output_bias", None)) is not None:
        spec.projection.bias = _array(bias)
    if int8:
        _smooth_outliers(
            spec.projection, spec.layer_norm if core.norm_placement == "pre" else spec.layer[-1].ffn.layer_norm
        )
    return spec


def _smooth_outliers(projection: Any, norm: Any) -> None:
    """Moves the last norm's bias and largest gains into the output layer, which leaves the probabilities as they are.

    Otherwise a few huge channels, as GPT-2 has, or the mean of all rows would use up the range of 8 bits.
    """
    weight, gains = projection.weight - projection.weight.mean(0), np.abs(norm.gamma)
    excess = np.maximum(gains / max(np.median(gains), 1e-12), 1, dtype=np.float32)
    projection.weight, norm.gamma = weight * excess, norm.gamma / excess
    if hasattr(norm, "beta"):
        projection.bias = weight @ norm.beta + (projection.bias if projection.has_bias() else 0)
        norm.beta = np.zeros_like(norm.beta)


def write_spec(spec: Any, predictor: Predictor[Any, Any, Any], folder: Path, *, int8: bool) -> str:
    """Saves the converted model, and returns a paragraph for the model card."""
    control, core = predictor.description.control, predictor.config.core
    spec.config.unk_token, spec.config.bos_token, spec.config.eos_token = named(
        [control.pad, control.start, control.end]
    )
    spec.config.layer_norm_epsilon = build_norm(core).eps
    if int8:
        specs().model_spec.visit_spec(spec, _quantise)
    spec.validate()
    spec.optimize()
    (folder / FOLDER).mkdir()
    spec.save(os.fspath(folder / FOLDER))
    return (
        f"`{FOLDER}/` is a model of that library, in {'int8' if int8 else 'fp32'}. Its tokens are the ids of "
        '`tokenizer.json` as strings, such as `"17"`.'
    )


def _quantise(layer: Any, name: str, weight: Any) -> None:
    """Quantises a weight matrix to int8, with one scale for each row.

    Without VNNI, a CPU adds two neighbouring products in 16 bits, so each pair's summed weights must fit in 8 too.
    """
    if name.endswith("/weight"):
        pairs = np.add.reduceat(weight, range(0, weight.shape[1], 2), axis=1)
        largest = np.maximum(np.abs(weight).max(1), np.abs(pairs).max(1))
        layer.weight_scale = 127 / largest.clip(1e-12)
        layer.weight = np.rint(weight * layer.weight_scale[:, None]).astype(np.int8)


def _options(core: CoreConfig, embedding: TextEmbedding) -> dict[str, Any]:
    options = {
        "pre_norm": core.norm_placement == "pre",
        "rms_norm": core.norm == "rms",
        "activation": specs().Activation[(_ACTIVATIONS | _GATED)[core.activation]],
        "ffn_glu": core.activation in _GATED,
        "layernorm_embedding": not isinstance(embedding.norm, nn.Identity),
        "num_heads_kv": core.key_value_heads or core.heads,
        "head_dim": core.head_width,
        "qk_norm": core.qk_norm,
        "relative_attention_bias": core.positions == "relative",
    }
    if core.positions == "rotary":
        options |= {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": core.rotary_base or 10_000}
        if core.yarn_factor:
            options |= {
                "rotary_scaling_type": specs().RotaryScalingType.Llama3,
                "rotary_scaling_factor": core.yarn_factor,
                "original_max_position_embeddings": core.yarn_length,
            }
    return options


def _fill_stack(spec: Any, core: CoreConfig, stack: Any, embedding: TextEmbedding, max_length: int) -> None:
    spec.scale_embeddings = embedding.scale != 1
    if hasattr(spec, "position_encodings"):  # Without a table, the engine would add sinusoids of its own.
        spec.position_encodings.encodings = _array(embedding.positions(torch.zeros(1, max_length, core.width))[0])
    for name, norm in {"layer_norm": stack.norm, "layernorm_embedding": embedding.norm}.items():
        if hasattr(spec, name):
            _fill_norm(getattr(spec, name), norm)
    first = stack.blocks[0].self_attention.sublayer.positions
    for layer, block in zip(spec.layer, stack.blocks, strict=True):
        own = block.self_attention.sublayer
        _fill_attention(layer.self_attention, block.self_attention, [[own.query, own.key, own.value], [own.output]])
        if core.positions == "rotary" and core.yarn_factor:
            layer.self_attention.rotary_low_freq_factor, layer.self_attention.rotary_high_freq_factor = 1.0, 4.0
        if isinstance(first, LearnedBias):
            require(
                torch.equal(own.positions.table, first.table),
                "CTranslate2 has model.core.positions relative only with one table for all layers, as in a published "
                "T5: export this model without --format.",
            )
            layer.self_attention.relative_attention_bias = _array(first.gain * first.table[0])
            layer.self_attention.relative_attention_max_distance = np.int32(first.FURTHEST)
        if block.cross_attention:
            own = block.cross_attention.sublayer
            _fill_attention(layer.attention, block.cross_attention, [[own.query], [own.key, own.value], [own.output]])
        _fill_feedforward(layer.ffn, block.feedforward)


def _fill_attention(spec: Any, residual: Any, groups: list[list[nn.Linear]]) -> None:
    """Copies an attention layer's weights. The engine holds each group of projections as one matrix."""
    _fill_norm(spec.layer_norm, residual.norm)
    for linear, group in zip(spec.linear, groups, strict=True):
        _fill_linear(linear, group)
    if hasattr(spec, "q_norm"):
        _fill_norm(spec.q_norm, residual.sublayer.query_norm)
        _fill_norm(spec.k_norm, residual.sublayer.key_norm)


def _fill_feedforward(spec: Any, residual: Any) -> None:
    own = residual.sublayer
    _fill_norm(spec.layer_norm, residual.norm)
    _fill_linear(spec.linear_0, [own.input], slice(own.output.in_features))
    if hasattr(spec, "linear_0_noact"):
        _fill_linear(spec.linear_0_noact, [own.input], slice(own.output.in_features, None))
    _fill_linear(spec.linear_1, [own.output])


def _fill_linear(spec: Any, layers: Iterable[Any], rows: slice = slice(None)) -> None:
    weights, biases = zip(*((layer.weight, layer.bias) for layer in layers), strict=True)
    spec.weight = _array(torch.cat(weights)[rows])
    if biases[0] is not None:
        spec.bias = _array(torch.cat(biases)[rows])


def _fill_norm(spec: Any, norm: Any) -> None:
    spec.gamma = _array(norm.weight)
    if hasattr(spec, "beta"):
        spec.beta = np.zeros_like(spec.gamma) if norm.bias is None else _array(norm.bias)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
