"""A post-norm translator with sinusoids, as transformers' Marian and as a CTranslate2 model."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PAD, START, END = 0, 1, 2
_NAMES = {
    "embedding.tokens": "shared",
    ".blocks.": ".layers.",
    "self_attention.norm": "self_attn_layer_norm",
    "cross_attention.norm": "encoder_attn_layer_norm",
    "feedforward.norm": "final_layer_norm",
    "feedforward.sublayer.input": "fc1",
    "feedforward.sublayer.output": "fc2",
    "self_attention.sublayer": "self_attn",
    "cross_attention.sublayer": "encoder_attn",
    **{"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"},
}


def marian_config(shape: dict[str, Any], **options: Any) -> Any:
    from transformers import MarianConfig

    sizes = {"layers": shape["layers"], "attention_heads": shape["heads"], "ffn_dim": shape["feedforward"]}
    return MarianConfig(
        vocab_size=shape["vocabulary"],
        d_model=shape["width"],
        max_position_embeddings=shape["max_length"],
        dropout=shape["dropout"],
        scale_embedding=True,
        pad_token_id=PAD,
        decoder_start_token_id=START,
        eos_token_id=END,
        forced_eos_token_id=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **options,
    )


def to_marian(weights: dict[str, Tensor], shape: dict[str, Any]) -> Any:
    """Marian has all sines before all cosines, so the channels of the residual stream are put in that order."""
    from transformers import MarianMTModel

    model = MarianMTModel(marian_config(shape)).eval()
    order = torch.arange(shape["width"]).view(-1, 2).T.flatten()
    for name, weight in weights.items():
        if re.search(r"\.(output|norm)\.", name):
            weight = weight[order]
        elif weight.ndim == 2:
            weight = weight[:, order]
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        model.model.get_parameter(name).data.copy_(weight)
    return model


def write_ctranslate2(model: Any, folder: Path) -> None:
    """Its tokens are the ids, as text. The loader for Marian would change the start token, and BART's does not."""
    from ctranslate2.converters.transformers import BartLoader

    model.config.normalize_before = model.config.normalize_embedding = False
    loader = BartLoader()
    spec = loader.get_model_spec(model)
    loader.set_vocabulary(spec, [str(token) for token in range(model.config.vocab_size)])
    spec.config.unk_token, spec.config.eos_token = str(PAD), str(END)
    spec.config.bos_token = spec.config.decoder_start_token = str(START)
    spec.validate()
    spec.optimize()
    folder.mkdir(parents=True, exist_ok=True)
    spec.save(str(folder))
