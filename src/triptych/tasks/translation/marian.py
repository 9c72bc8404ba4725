"""Marian (Junczys-Dowmunt et al., 2018), which the OPUS-MT translators use (Tiedemann and Thottingal, 2020)."""

from typing import Any

import torch

from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.export.tokenizer_export import write_tokenizer
from triptych.pretrained.generation import GENERATION_FILE, generation_file, read_generation, read_search
from triptych.pretrained.published import Draft, Family, Published, published_activation
from triptych.pretrained.vocabulary import read_vocabulary
from triptych.pretrained.weights import Weights
from triptych.tasks.translation.config import TranslatorConfig
from triptych.tasks.translation.model import TranslationDescription

_ATTENTION = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}


def _describe(model: Published) -> tuple[TranslatorConfig, TranslationDescription, Tokenizer]:
    theirs = model.config
    model.require_options({f"decoder_{name}": theirs[f"encoder_{name}"] for name in ("attention_heads", "ffn_dim")})
    core = CoreConfig(
        width=theirs["d_model"],
        heads=theirs["encoder_attention_heads"],
        layers=theirs["encoder_layers"],
        feedforward=theirs["encoder_ffn_dim"],
        norm_placement="post",
        activation=model.activation("activation_function", "gelu"),
    )
    config = TranslatorConfig(
        core=core,
        decoder_layers=theirs["decoder_layers"],
        scale_embeddings=theirs.get("scale_embedding", False),
        output_bias=True,
        search=read_search(model, 1),
    )
    vocabulary = read_vocabulary(model, "<(pad|unk|s|/s)>")
    tokenizer, settings, end = vocabulary.tokenizer, vocabulary.settings, theirs["eos_token_id"]
    description = TranslationDescription(
        vocabulary_size=len(tokenizer),
        max_length=theirs["max_position_embeddings"],
        source_length=vocabulary.length_below(theirs["max_position_embeddings"]),
        source_lang=settings.get("source_lang"),
        target_lang=settings.get("target_lang"),
        bleu_tokenizer="13a",
        by_sentence=True,
        control=vocabulary.control(theirs["pad_token_id"], theirs["decoder_start_token_id"], end),
        generation=read_generation(model, end, searches=True),
    )
    return config, description, tokenizer


def _convert(weights: Weights, config: TranslatorConfig, _data: TranslationDescription) -> None:
    # Marian's sinusoids have all sines first, and ours alternate, so the residual stream's channels are reordered.
    channels = torch.arange(config.core.width)
    order = torch.cat([channels[::2], channels[1::2]])

    def reading(ours: str, theirs: str) -> None:
        weights.pair(f"{ours}.weight", f"{theirs}.weight", lambda x: x[:, order.argsort()], lambda x: x[:, order])

    def writing(ours: str, theirs: str) -> None:
        for part in ("weight", "bias"):
            weights.pair(f"{ours}.{part}", f"{theirs}.{part}", lambda x: x[order.argsort()], lambda x: x[order])

    def sublayer(ours: str, inputs: dict[str, str], output: str, norm: str) -> None:
        for our_name, their_name in inputs.items():
            reading(f"{ours}.sublayer.{our_name}", their_name)
            weights.pair(f"{ours}.sublayer.{our_name}.bias", f"{their_name}.bias")
        writing(f"{ours}.sublayer.output", output)
        writing(f"{ours}.norm", norm)

    copies = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"]
    table = next((name for name in copies if name in weights), copies[0])
    reading("embedding.tokens", table.removesuffix(".weight"))
    weights.drop_copies(table, *copies)
    if "final_logits_bias" in weights:
        weights.pair("output_bias", "final_logits_bias", lambda bias: bias[0], lambda bias: bias[None])
    else:
        weights.pair("output_bias", table, lambda rows: rows.new_zeros(len(rows)))
    for stack, layers in (("encoder", config.core.layers), ("decoder", config.decoder_layers or config.core.layers)):
        for layer in range(layers):
            ours, theirs = f"{stack}.blocks.{layer}.", f"{stack}.layers.{layer}."
            for part, name in list(_ATTENTION.items())[: 1 + (stack == "decoder")]:
                inputs = {own: f"{theirs}{name}.{other}" for own, other in _PROJECTIONS.items()}
                sublayer(ours + part, inputs, f"{theirs}{name}.out_proj", f"{theirs}{name}_layer_norm")
            sublayer(f"{ours}feedforward", {"input": f"{theirs}fc1"}, f"{theirs}fc2", f"{theirs}final_layer_norm")
    weights.drop(r"(en|de)coder\.embed_positions\.weight")  # These are sinusoids, which the core computes.


def _publish(draft: Draft) -> dict[str, Any]:
    core, data = draft.config.core, draft.description
    draft.weights.setdefault("output_bias", torch.zeros(data.vocabulary_size))
    draft.change(output_bias=True)
    languages = {"source_lang": data.source_lang, "target_lang": data.target_lang}
    write_tokenizer(draft, start=False, end=True, length=data.room + data.template.added, **languages)
    draft.files[GENERATION_FILE] = generation_file(data, draft.config.search)
    return {
        "d_model": core.width,
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], core.heads),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], core.feedforward),
        "encoder_layers": core.layers,
        "decoder_layers": draft.config.decoder_layers or core.layers,
        "activation_function": published_activation(core.activation),
        "scale_embedding": draft.config.scale_embeddings,
        "max_position_embeddings": data.max_length,
        "decoder_start_token_id": data.control.start,
        "forced_eos_token_id": data.control.end if data.generation.force_end else None,
    }


MARIAN = Family(
    ["MarianModel", "MarianMTModel"],
    {"share_encoder_decoder_embeddings": True, "tie_word_embeddings": True, "is_encoder_decoder": True},
    _describe,
    _convert,
    _publish,
    "model.",
)
