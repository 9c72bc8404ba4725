"""The settings that sentence-transformers keeps beside an encoder. Each is followed, or refused by name."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from triptych.errors import require
from triptych.pretrained.published import MODULES_FILE, POOLING_FILE, Published
from triptych.pretrained.weights import weight_files
from triptych.storage.checksums import read_tensors
from triptych.tasks.documents.model import VECTOR_ACTIVATIONS, VectorStep

_MODEL_FILE = "config_sentence_transformers.json"
_ENCODER_FILES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "xlm-roberta")]
_IGNORED_OPTIONS = ("modality_config", "module_output_name", "unpad_inputs", "backend", "trust_remote_code")
_POOLED_VECTOR_OPTIONS = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


@dataclass(frozen=True)
class SentenceSettings:
    pooling: Literal["mean", "cls"] | None = None
    length: int | None = None
    lowercase: bool = False
    prompt: str = ""
    pools_prompt: bool = True
    steps: tuple[VectorStep, ...] = ()


def read_sentence_settings(model: Published) -> SentenceSettings:
    """Reads a model's settings. A classifier's folder may hold those of its original encoder, which are ignored."""
    kind = model.read(_MODEL_FILE).get("model_type") or "SentenceTransformer"
    if model.is_classifier and kind != "CrossEncoder":
        return SentenceSettings()
    model.require_options({"model_type": "CrossEncoder" if model.is_classifier else "SentenceTransformer"}, _MODEL_FILE)
    settings, modules = replace(_encoder_settings(model), prompt=_prompt(model)), _modules(model)
    if model.is_classifier:
        if len(modules) > 1:
            model.refuse(MODULES_FILE, f"has a {modules[1][0]} module after a classifier")
        return settings
    file = f"{modules[1][1]}/config.json" if modules else POOLING_FILE
    if not (options := model.read(file)):
        require(not modules, f"{model.name} has no {file}, which says how to pool its tokens.")
        return settings
    # Older versions have a flag for each mode.
    flags = [re.sub("^pooling_mode_|_tokens?$", "", key) for key, on in options.items() if "_mode_" in key and on]
    modes = options.get("pooling_mode") or flags or "mean"
    mode: Any = modes if isinstance(modes, str) else " and ".join(modes)
    require(mode in ("mean", "cls"), f"{model.name}: {file} asks for {mode} pooling, and Triptych has mean and cls.")
    if settings.prompt and mode == "cls":
        model.require_options({"include_prompt": True}, file)
    steps = [_step(model, name, path) for name, path in modules[2:] if name != "Dropout"]
    if width := model.read(_MODEL_FILE).get("truncate_dim"):
        steps.append(VectorStep("truncate", outputs=width))
    return replace(settings, pooling=mode, pools_prompt=options.get("include_prompt", True), steps=tuple(steps))


def step_weights(model: Published) -> dict[str, Tensor]:
    """Reads the weights of the modules after the pooling, under their names in a DocumentClassifier."""
    steps = [(name, path) for name, path in _modules(model)[2:] if name != "Dropout" and not model.is_classifier]
    weights: dict[str, Tensor] = {}
    for number, (name, path) in enumerate(steps):
        if name != "Normalize":
            files = weight_files(model.path(f"{path}/config.json").parent)
            require(files, f"{model.name} has no {path}/model.safetensors, which holds its {name} module.")
            own = {key.rpartition(".")[2]: value.float() for key, value in read_tensors(files[0]).items()}
            own.setdefault("bias", torch.zeros(len(own["weight"])))
            weights |= {f"pool.{number}.layer.{key}": value for key, value in own.items()}
    return weights


def _modules(model: Published) -> list[tuple[str, str]]:
    """Lists the class and the folder of each sentence-transformers module, in order."""
    modules = []
    for module in model.read(MODULES_FILE):
        is_theirs = module["type"].startswith("sentence_transformers.")
        modules.append((module["type"].rpartition(".")[2] if is_theirs else module["type"], module["path"]))
    expected = ["Transformer", "Pooling"][: 1 if model.is_classifier else 2]
    for (name, _), usual in zip(modules, expected, strict=False):
        if name != usual:
            model.refuse(MODULES_FILE, f"has a {name} module in the place of {usual}")
    if modules and (modules[0][1].strip("./") or len(modules) < len(expected)):
        model.refuse(MODULES_FILE, "has its Transformer in another folder, or no Pooling after it")
    return modules


def _encoder_settings(model: Published) -> SentenceSettings:
    file = next((name for name in _ENCODER_FILES if model.read(name)), _ENCODER_FILES[0])
    options = dict(model.read(file))
    length, lowercase = options.pop("max_seq_length", None), options.pop("do_lower_case", False)
    for name in ("tokenizer_args", "processor_kwargs", "model_args", "model_kwargs", "config_args", "config_kwargs"):
        options |= options.pop(name, None) or {}
    length = options.pop("model_max_length", length)
    task = "sequence-classification" if model.is_classifier else "feature-extraction"
    for option, value in options.items():
        if option not in _IGNORED_OPTIONS and value not in (None, {}) and (option, value) != ("transformer_task", task):
            model.refuse(file, f"sets {option} to {value!r}")
    if "message" in options.get("modality_config", ()):
        model.refuse(file, "has a modality_config that reads texts through a chat template")
    return SentenceSettings(length=length, lowercase=lowercase)


def _prompt(model: Published) -> str:
    options = model.read(_MODEL_FILE)
    if (name := options.get("default_prompt_name")) is None:
        return ""
    prompts = {"query": "", "document": ""} | (options.get("prompts") or {})
    require(
        name in prompts, f"{model.name}: the default_prompt_name {name!r} of {_MODEL_FILE} is not among its prompts."
    )
    return prompts[name] or ""


def _step(model: Published, name: str, path: str) -> VectorStep:
    file = f"{path}/config.json"
    if name not in ("Normalize", "Dense", "LayerNorm"):
        model.refuse(MODULES_FILE, f"has a {name} module")
    model.require_options(_POOLED_VECTOR_OPTIONS | {"use_residual": False}, file)
    if name == "Normalize":
        return VectorStep("normalise")
    require(options := model.read(file), f"{model.name} has no {file}, which describes its {name} module.")
    if name == "LayerNorm":
        return VectorStep("layer_norm", inputs=options["dimension"])
    activation = options.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.") or (own := activation.rpartition(".")[2]) not in VECTOR_ACTIVATIONS:
        model.refuse(file, f"sets activation_function to {activation!r}")
    return VectorStep("dense", options["in_features"], options["out_features"], own)
