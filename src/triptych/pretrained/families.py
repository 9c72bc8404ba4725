from torch import Tensor

from triptych.errors import listing, require
from triptych.models.stored import StoredModel
from triptych.pretrained.bert import BERT, DISTILBERT
from triptych.pretrained.gpt2 import GPT2
from triptych.pretrained.published import Family, Published
from triptych.pretrained.t5 import T5
from triptych.pretrained.vit import VIT
from triptych.pretrained.weights import WEIGHT_FILES, Weights, weight_files

FAMILIES = {"bert": BERT, "distilbert": DISTILBERT, "gpt2": GPT2, "t5": T5, "vit": VIT}
"""By config.json's `model_type`."""
_IN_EVERY_FAMILY: dict[str, object] = {"pruned_heads": {}, "quantization_config": None, "auto_map": None}


def family_of(model: Published) -> Family:
    """It reads config.json alone, so a model can be refused before its weights are downloaded."""
    kind = model.config.get("model_type")
    require(kind in FAMILIES, f"{model.name} is of the model_type {kind!r}, and Triptych reads {listing(FAMILIES)}.")
    family = FAMILIES[str(kind)]
    for name in model.config.get("architectures") or []:
        require(
            name in family.architectures,
            f"{model.name} is a {name}, and of its family Triptych reads {listing(family.architectures)}.",
        )
    model.require_options({**_IN_EVERY_FAMILY, **family.supported})
    return family


def read_published(model: Published) -> StoredModel:
    family = family_of(model)
    config, description, tokenizer = family.describe(model)
    require(weight_files(model.folder), f"{model.name} has no {WEIGHT_FILES[0]}, or lacks one of its shards.")

    def read_weights() -> dict[str, Tensor]:
        weights = Weights(model.name, model.folder)
        family.convert(weights, config, description)
        return weights.finish()

    return StoredModel(config, description, tokenizer, read_weights)
