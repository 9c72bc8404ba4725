"""T5 (Raffel et al., 2020) and its later versions, such as Flan-T5 and UMT5, as translators."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triptych.core import CoreConfig
from triptych.core.positions import LearnedBias
from triptych.data.tokenizer import Tokenizer
from triptych.errors import require
from triptych.export.tokenizer_export import write_tokenizer
from triptych.pretrained.forms import TOKENS, fold_embedding_scale
from triptych.pretrained.generation import GENERATION_FILE, generation_file, read_generation, read_search
from triptych.pretrained.published import ACTIVATIONS, Draft, Family, Published, published_activation
from triptych.pretrained.vocabulary import read_vocabulary
from triptych.pretrained.weights import Weights
from triptych.tasks.translation.config import TranslatorConfig
from triptych.tasks.translation.model import TranslationDescription

_ACTIVATIONS = ACTIVATIONS | {"gated-gelu": "geglu", "gated-silu": "swiglu"}
_SUBLAYERS = {
    "encoder": {"self_attention": "SelfAttention", "feedforward": "DenseReluDense"},
    "decoder": {
        "self_attention": "SelfAttention",
        "cross_attention": "EncDecAttention",
        "feedforward": "DenseReluDense",
    },
}


def _describe(model: Published) -> tuple[TranslatorConfig, TranslationDescription, Tokenizer]:
    theirs = model.config
    core = CoreConfig(
        width=theirs["d_model"],
        heads=theirs["num_heads"],
        attention_width=theirs["num_heads"] * theirs["d_kv"],
        layers=theirs["num_layers"],
        feedforward=theirs["d_ff"],
        positions="relative",
        norm="rms",
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-6),
        activation=model.activation(
            "feed_forward_proj", "gated-gelu" if theirs["model_type"] == "umt5" else "relu", _ACTIVATIONS
        ),
        bias=False,
    )
    is_tied = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True))
    tasks = theirs.get("task_specific_params") or {}
    named = (re.fullmatch("translation_(.+)_to_(.+)", name) for name in tasks)
    pair = min(filter(None, named), key=lambda match: match.groups() != ("en", "de"), default=None)
    task = tasks[pair[0]] if pair else {}
    config = TranslatorConfig(
        core=core,
        decoder_layers=theirs.get("num_decoder_layers") or core.layers,
        scale_embeddings=is_tied,
        tie_embeddings=is_tied,
        search=read_search(model, task.get("num_beams", 4)),
    )
    vocabulary = read_vocabulary(model, r"<(pad|unk|/s|extra_id_\d+)>")
    tokenizer, length = vocabulary.tokenizer, max(theirs.get("n_positions", 512), vocabulary.length or 0)
    pad, end = theirs.get("pad_token_id", 0), theirs.get("eos_token_id", 1)
    description = TranslationDescription(
        vocabulary_size=len(tokenizer),
        max_length=length,
        source_length=vocabulary.length_below(length),
        source_lang=pair[1] if pair else None,
        target_lang=pair[2] if pair else None,
        bleu_tokenizer="13a",
        prefix=task.get("prefix", ""),
        control=vocabulary.control(pad, theirs.get("decoder_start_token_id") or pad, end),
        generation=read_generation(model, end, searches=True),
    )
    return config, description, tokenizer


def _convert(shares_bias: bool, weights: Weights, config: TranslatorConfig, _data: TranslationDescription) -> None:
    core = config.core
    # T5 divides by √width before its output layer, where this core multiplies by it after its input layer.
    scale = core.width**0.5 if config.scale_embeddings else 1.0
    weights.pair(TOKENS, "shared.weight", lambda table: table / scale, lambda table: table * scale)
    if not config.tie_embeddings:
        weights.pair("output.weight", "lm_head.weight" if "lm_head.weight" in weights else "shared.weight", torch.clone)
    weights.drop_copies("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    for stack, layers in (("encoder", core.layers), ("decoder", config.decoder_layers or core.layers)):
        _convert_stack(weights, core, stack, layers)
        if shares_bias:
            _link_bias(weights, stack, range(layers), core.head_width**0.5)
        else:
            for layer in range(layers):
                _link_bias(weights, stack, [layer], core.head_width**0.5)
    weights.drop(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight")  # T5 never reads it.


def _convert_stack(weights: Weights, core: CoreConfig, stack: str, layers: int) -> None:
    weights.move({"norm": "final_layer_norm"}, f"{stack}.", f"{stack}.", bias=False)
    root = core.head_width**0.5
    for layer in range(layers):
        for number, (our_part, their_part) in enumerate(_SUBLAYERS[stack].items()):
            ours, theirs = f"{stack}.blocks.{layer}.{our_part}.", f"{stack}.block.{layer}.layer.{number}."
            weights.move({"norm": "layer_norm"}, ours, theirs, bias=False)
            ours, theirs = f"{ours}sublayer.", f"{theirs}{their_part}."
            if our_part == "feedforward":
                inputs = ["wi_0", "wi_1"] if core.activation.endswith("glu") else ["wi"]
                weights.pair(f"{ours}input.weight", [f"{theirs}{name}.weight" for name in inputs])
                weights.move({"output": "wo"}, ours, theirs, bias=False)
            else:
                weights.move({"key": "k", "value": "v", "output": "o"}, ours, theirs, bias=False)
                # T5 does not divide its scores by √(head width), so the queries make up for that.
                weights.pair(f"{ours}query.weight", f"{theirs}q.weight", lambda x: x * root, lambda x: x / root)


def _link_bias(weights: Weights, stack: str, layers: Sequence[int], gain: float) -> None:
    """Maps the position bias that these T5 layers share. Here each has a copy, in a table with a spare second axis."""

    def write(*tables: Tensor) -> list[Tensor]:
        require(all(map(tables[0].equal, tables)), "T5's layers share their position bias, and this model's do not.")
        return [tables[0][0] * gain]

    weights.link(
        [f"{stack}.blocks.{layer}.self_attention.sublayer.positions.table" for layer in layers],
        [f"{stack}.block.{layers[0]}.layer.0.SelfAttention.relative_attention_bias.weight"],
        lambda bias: [torch.stack([bias / gain, torch.zeros_like(bias)]) for _ in layers],
        write,
    )


def _publish(draft: Draft) -> dict[str, Any]:
    if not draft.config.tie_embeddings:
        fold_embedding_scale(draft)
    config, core, data = draft.config, draft.config.core, draft.description
    write_tokenizer(draft, start=False, end=True, length=data.room + data.template.added)
    draft.files[GENERATION_FILE] = generation_file(data, config.search)
    task = f"translation_{data.source_lang or 'source'}_to_{data.target_lang or 'target'}"
    return {
        "d_model": core.width,
        "num_heads": core.heads,
        "d_kv": core.head_width,
        "d_ff": core.feedforward,
        "num_layers": core.layers,
        "num_decoder_layers": config.decoder_layers or core.layers,
        "feed_forward_proj": published_activation(core.activation, _ACTIVATIONS),
        "layer_norm_epsilon": core.norm_epsilon,
        "n_positions": data.max_length,
        "tie_word_embeddings": config.tie_embeddings,
        "decoder_start_token_id": data.control.start,
        "task_specific_params": {task: {"prefix": f"{data.prefix.strip()} ".lstrip()}},
    }


_SUPPORTED = {
    "relative_attention_num_buckets": LearnedBias.BUCKETS,
    "relative_attention_max_distance": LearnedBias.FURTHEST,
    "is_encoder_decoder": True,
}
T5 = Family(
    ["T5Model", "T5WithLMHeadModel", "T5ForConditionalGeneration"],
    _SUPPORTED,
    _describe,
    partial(_convert, True),
    _publish,
)
UMT5 = Family(["UMT5Model", "UMT5ForConditionalGeneration"], _SUPPORTED, _describe, partial(_convert, False), _publish)
