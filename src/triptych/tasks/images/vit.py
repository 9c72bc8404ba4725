"""ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2024), as image classifiers."""

from typing import Any

import torch.nn.functional as F

from triptych.core import CoreConfig
from triptych.errors import require
from triptych.pretrained.forms import POSITIONS, tabulate_positions
from triptych.pretrained.published import Draft, Family, Published, published_activation
from triptych.pretrained.weights import Weights
from triptych.tasks.classification.classes import LAST_LAYER, publish_classes, published_classes
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.model import ImageDescription, patch_side, resized_grid
from triptych.tasks.images.processor import read_processor, write_processor

_ATTENTION = {
    "self_attention.sublayer.query": "attention.attention.query",
    "self_attention.sublayer.key": "attention.attention.key",
    "self_attention.sublayer.value": "attention.attention.value",
    "self_attention.sublayer.output": "attention.output.dense",
}
_OTHERS = ("self_attention.norm", "feedforward.norm", "feedforward.sublayer.input", "feedforward.sublayer.output")
_VIT = ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
_DINOV2, _GATED_DINOV2 = (
    ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    ("norm1", "norm2", "mlp.weights_in", "mlp.weights_out"),
)
_SCALES = {"self_attention.after.1.gain": "layer_scale1.lambda1", "feedforward.after.1.gain": "layer_scale2.lambda1"}


def _describe(model: Published) -> tuple[VisionTransformerConfig, ImageDescription, None]:
    theirs, is_dino = model.config, model.config["model_type"] == "dinov2"
    for option in ("image_size", "patch_size"):
        require(isinstance(theirs[option], int), f"{model.name}: its {option} {theirs[option]} is not one number.")
    hidden = int(theirs["hidden_size"] * theirs.get("mlp_ratio", 4)) if is_dino else theirs["intermediate_size"]
    is_gated = is_dino and theirs.get("use_swiglu_ffn")
    core = CoreConfig(
        width=theirs["hidden_size"],
        heads=theirs["num_attention_heads"],
        layers=theirs["num_hidden_layers"],
        feedforward=(int(hidden * 2 / 3) + 7) // 8 * 8 if is_gated else hidden,
        positions="learned",
        activation="swiglu" if is_gated else model.activation("hidden_act", "gelu"),
        norm_epsilon=theirs.get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
        layer_scale=theirs.get("layerscale_value", 1.0) if is_dino else None,
    )
    pooling: Any = "cls_and_mean" if is_dino and model.is_classifier else "cls"
    description = ImageDescription(image=read_processor(model), image_column=None, classes=published_classes(model))
    return VisionTransformerConfig(core=core, patch_size=theirs["patch_size"], pooling=pooling), description, None


def _convert(weights: Weights, config: VisionTransformerConfig, data: ImageDescription) -> None:
    core, side = config.core, data.image.size // patch_side(config, data.image.size)
    # The CLS token has no position here, so its own is added to it once.
    weights.link(
        ["embedding.leading", POSITIONS],
        ["embeddings.cls_token", "embeddings.position_embeddings"],
        lambda token, table: [token + table[0, 0], resized_grid(table[0, 1:], side)],
        lambda token, table: [token, F.pad(table, (0, 0, 1, 0))[None]],
    )
    weights.move({"embedding.patches": "embeddings.patch_embeddings.projection", "encoder.norm": "layernorm"})
    names = _VIT if core.layer_scale is None else _GATED_DINOV2 if core.activation == "swiglu" else _DINOV2
    for layer in range(core.layers):
        ours, theirs = f"encoder.blocks.{layer}.", f"encoder.layer.{layer}."
        weights.move(_ATTENTION | dict(zip(_OTHERS, names, strict=True)), ours, theirs)
        if core.layer_scale is not None:
            for own, other in _SCALES.items():
                weights.pair(ours + own, theirs + other)
    if data.classes:
        weights.move({"head.output": "classifier"})
    weights.drop(r"pooler\.dense\..*|embeddings\.mask_token")  # A ViT's classifier reads the CLS token itself.


def _publish_vit(draft: Draft) -> dict[str, Any]:
    size = draft.description.image.size
    draft.change(patch_size=(patch := patch_side(draft.config, size)))
    tabulate_positions(draft, size // patch, size // patch)
    write_processor(draft)
    core = draft.config.core
    return publish_classes(draft) | {
        "hidden_size": core.width,
        "num_attention_heads": core.heads,
        "num_hidden_layers": core.layers,
        "intermediate_size": core.feedforward,
        "hidden_act": published_activation(core.activation),
        "layer_norm_eps": core.norm_epsilon,
        "image_size": size,
        "patch_size": patch,
    }


def _publish_dinov2(draft: Draft) -> dict[str, Any]:
    options, core = _publish_vit(draft), draft.config.core
    if draft.config.pooling == "cls":  # The mean gets no weight.
        draft.weights[LAST_LAYER[0]] = F.pad(draft.weights[LAST_LAYER[0]], (0, core.width))
        draft.change(pooling="cls_and_mean")
    is_gated = core.activation == "swiglu"
    ratio = max(1, round(options.pop("intermediate_size") * (1.5 if is_gated else 1) / core.width))
    scale = 1.0 if core.layer_scale is None else core.layer_scale
    return options | {
        "mlp_ratio": ratio,
        "use_swiglu_ffn": is_gated,
        "layerscale_value": scale,
        "use_mask_token": False,
    }


_RENAMED = {
    **{rf"attention\.{name[0]}_proj": f"attention.attention.{name}" for name in ("query", "key", "value")},
    r"attention\.o_proj": "attention.output.dense",
    r"mlp\.down_proj": "mlp.weights_out",
}
_RENAMED_IN_VIT = {r"^layers\.": "encoder.layer.", r"mlp\.fc1": "intermediate.dense", r"mlp\.fc2": "output.dense"}
VIT = Family(
    ["ViTModel", "ViTForImageClassification"],
    {"qkv_bias": True},
    _describe,
    _convert,
    _publish_vit,
    "vit.",
    renamed=_RENAMED | _RENAMED_IN_VIT,
)
DINOV2 = Family(
    ["Dinov2Model", "Dinov2ForImageClassification"],
    {"qkv_bias": True},
    _describe,
    _convert,
    _publish_dinov2,
    "dinov2.",
    renamed=_RENAMED,
)
