"""GPT-2 (Radford et al., 2019), as a language model."""

from typing import Any

import torch

from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.export.tokenizer_export import write_tokenizer
from triptych.pretrained.forms import POSITIONS, fold_embedding_scale, tabulate_positions
from triptych.pretrained.generation import GENERATION_FILE, generation_file
from triptych.pretrained.published import Draft, Family, Published, published_activation
from triptych.pretrained.weights import Weights
from triptych.tasks.language_model.model import LanguageModelConfig, LanguageModelDescription
from triptych.tasks.language_model.published import describe_language_model

_NORMS = {"self_attention.norm": "ln_1", "feedforward.norm": "ln_2"}
# GPT-2 stores these matrices transposed, and c_attn holds three of ours.
_LINEAR = {
    tuple(f"self_attention.sublayer.{part}" for part in ("query", "key", "value")): "attn.c_attn",
    ("self_attention.sublayer.output",): "attn.c_proj",
    ("feedforward.sublayer.input",): "mlp.c_fc",
    ("feedforward.sublayer.output",): "mlp.c_proj",
}


def _describe(model: Published) -> tuple[LanguageModelConfig, LanguageModelDescription, Tokenizer]:
    theirs = model.config
    core = CoreConfig(
        width=theirs["n_embd"],
        heads=theirs["n_head"],
        layers=theirs["n_layer"],
        feedforward=theirs.get("n_inner") or 4 * theirs["n_embd"],
        positions="learned",
        activation=model.activation("activation_function", "gelu_new"),
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-5),
    )
    description, tokenizer = describe_language_model(model, theirs["n_positions"])
    is_tied = theirs.get("tie_word_embeddings", True)
    return LanguageModelConfig(core=core, scale_embeddings=False, tie_embeddings=is_tied), description, tokenizer


def _convert(weights: Weights, config: LanguageModelConfig, _data: LanguageModelDescription) -> None:
    weights.move({"embedding.tokens": "wte"} | ({} if config.tie_embeddings else {"output": "lm_head"}), bias=False)
    weights.pair(POSITIONS, "wpe.weight")
    weights.move({"decoder.norm": "ln_f"})
    for layer in range(config.core.layers):
        ours, theirs = f"decoder.blocks.{layer}.", f"h.{layer}."
        weights.move(_NORMS, ours, theirs)
        for names, source in _LINEAR.items():
            for part in ("weight", "bias"):
                weights.pair([f"{ours}{name}.{part}" for name in names], f"{theirs}{source}.{part}", torch.t, torch.t)
    weights.drop_copies("wte.weight", "lm_head.weight")
    weights.drop(r"h\.\d+\.attn\.(masked_)?bias")  # These buffers hold the causal mask.


def _publish(draft: Draft) -> dict[str, Any]:
    fold_embedding_scale(draft)
    tabulate_positions(draft, draft.description.longest)
    core, data = draft.config.core, draft.description
    write_tokenizer(draft, start=False, end=False, padding_side="left")
    draft.files[GENERATION_FILE] = generation_file(data)
    return {
        "n_embd": core.width,
        "n_head": core.heads,
        "n_layer": core.layers,
        "n_inner": core.feedforward,
        "n_positions": data.longest,
        "activation_function": published_activation(core.activation),
        "layer_norm_epsilon": core.norm_epsilon,
        "tie_word_embeddings": draft.config.tie_embeddings,
    }


GPT2 = Family(
    ["GPT2Model", "GPT2LMHeadModel"],
    {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    _describe,
    _convert,
    _publish,
    "transformer.",
)
