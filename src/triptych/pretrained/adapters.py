"""Reads a LoRA adapter that PEFT has saved, and merges it into its base model's weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triptych.errors import listing, require
from triptych.storage.checksums import read_tensors

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_SUPPORTED_OPTIONS = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "auto_mapping", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "trainable_token_indices"),
    # The saved tensors already show the effect of these options.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_bias", "modules_to_save", "fan_in_fan_out", "ensure_weight_tying"),
    # These matter only in training, or beside an option that is refused.
    *("lora_dropout", "inference_mode", "peft_version", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),
}
"""Triptych supports these options. Any other must be off, so one that PEFT adds later is refused at first."""
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""These initialisations leave the base's weights alone. Others, such as PiSSA, change them too."""
_TASKS = (None, "SEQ_CLS", "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_INPUT_TABLES = ("wte", "embed_tokens", "shared", "word_embeddings", "tok_embeddings")
_OUTPUT_TABLE = "lm_head.weight"
_PART = re.compile(r"(.*?)\.(lora_.*|token_adapter\.trainable_tokens_delta)")
_TRANSPOSED = re.compile(r".*\.c_(attn|proj|fc)")
"""GPT-2 stores these layers transposed. PEFT also decides by the layer's kind, whatever fan_in_fan_out says."""


@dataclass(frozen=True)
class Adapter:
    name: str
    """The adapted model's name, as the user gave it."""
    folder: Path
    options: dict[str, Any]

    def __post_init__(self) -> None:
        options = {"peft_type": "LORA", "task_type": None, "init_lora_weights": True} | self.options
        allowed = {"peft_type": ("LORA",), "task_type": _TASKS, "init_lora_weights": _PLAIN_INITIALISATIONS}
        for option, value in options.items():
            require(
                value in allowed[option] if option in allowed else option in _SUPPORTED_OPTIONS or not value,
                f"{self.name}: {ADAPTER_FILE} sets {option} to {value!r}, which Triptych cannot reproduce. "
                "Merge it with PEFT's merge_and_unload, and give that model.",
            )

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Reads the adapter's tensors, keyed by their names in the model without PEFT's wrappers."""
        files = [self.folder / name for name in ADAPTER_WEIGHT_FILES if (self.folder / name).is_file()]
        require(files, f"{self.name} has {ADAPTER_FILE}, and no {ADAPTER_WEIGHT_FILES[0]}.")
        wrappers = re.compile(r"^base_model\.model\.|(token_adapter\.)?base_layer\.|modules_to_save\.")
        saved = {name: tensor for name, tensor in read_tensors(files[0]).items() if ".original_module." not in name}
        return {wrappers.sub("", name): tensor.float() for name, tensor in saved.items()}

    def changed_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the base's config.json, updated for the head and the vocabulary that the adapter brings."""
        config, tensors = dict(config), self.tensors
        if trained := (self.options.get("auto_mapping") or {}).get("base_model_class"):
            config["architectures"] = [trained]
        output = next((tensors[n] for n in ("classifier.out_proj.weight", "classifier.weight") if n in tensors), None)
        if output is not None and len(config.get("id2label") or ()) != len(output):
            config |= {"id2label": None, "num_labels": len(output), "problem_type": None}
        tables = {name: tensor for name, tensor in tensors.items() if _is_table(name)}
        if sizes := [len(table) for name, table in tables.items() if not _PART.fullmatch(name)]:
            config["vocab_size"] = sizes[0]
        # PEFT changes only one of two tied tables, so they are no longer tied.
        if tables and config.get("is_encoder_decoder"):
            require(
                config.get("tie_word_embeddings") is False and all(name.startswith("lm_head") for name in tables),
                f"{self.name}: its adapter changes {listing(tables, 2)}, which this model uses in several places.",
            )
        elif tables:
            config["tie_word_embeddings"] = False
        return config

    @property
    def classifies(self) -> bool:
        return self.options.get("task_type") == "SEQ_CLS"

    def merge_into(self, weights: dict[str, Tensor], saved_name: Callable[[str], str]) -> None:
        """Merges the adapter into `weights` in place. `saved_name` maps a loaded model's names to keys of `weights`."""
        parts: dict[str, dict[str, Tensor]] = {}
        table = next((name for name in ("wte.weight", "embed_tokens.weight") if name in weights), None)
        if table and any(map(_is_table, self.tensors)):
            weights.setdefault(_OUTPUT_TABLE, weights[table])
        for name, tensor in self.tensors.items():
            if found := _PART.fullmatch(name):
                parts.setdefault(found[1], {})[found[2]] = tensor
            else:
                weights[saved_name(name)] = tensor
        for module, own in parts.items():
            weight, bias = (saved_name(f"{module}.{part}") for part in ("weight", "bias"))
            require(weight in weights, f"{self.name}: its adapter is for {module}, which its base lacks.")
            if "lora_B.bias" in own:
                require(bias in weights, f"{self.name}: its lora_bias needs a bias in {module}, which has none.")
                weights[bias] = weights[bias] + self._scale(module, len(own["lora_A.weight"])) * own.pop("lora_B.bias")
            weights[weight] = self._merged(module, weights[weight].float(), own)
            require(not own, f"{self.name}: its adapter has {listing(own)} for {module}, which Triptych cannot merge.")

    def _merged(self, module: str, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        """Returns one module's merged weight, and removes from `parts` the tensors that it has used."""
        if (rows := parts.pop("token_adapter.trainable_tokens_delta", None)) is not None:
            chosen = self.options["trainable_token_indices"]
            if isinstance(chosen, dict):
                chosen = chosen[max(chosen, key=module.endswith)]
            return weight.index_copy(0, torch.tensor(chosen), rows)
        is_table = "lora_embedding_A" in parts
        names = [f"lora_embedding_{side}" if is_table else f"lora_{side}.weight" for side in "AB"]
        if not parts.keys() >= set(names):
            return weight
        down, up = map(parts.pop, names)
        is_transposed = is_table or _TRANSPOSED.fullmatch(module)
        matrix = (weight.T if is_transposed else weight).flatten(1)
        change = self._scale(module, len(down)) * up.flatten(1) @ down.flatten(1)
        require(change.shape == matrix.shape, f"{self.name}: its adapter does not fit the size of its base's {module}.")
        matrix = matrix + change
        if (lengths := parts.pop("lora_magnitude_vector", None)) is not None:  # DoRA (Liu et al., 2024).
            matrix = matrix * (lengths.flatten() / matrix.norm(dim=1))[:, None]
        return (matrix.T if is_transposed else matrix).reshape(weight.shape).contiguous()

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self.options.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, self.options.get("lora_alpha", 8)) / (rank**0.5 if self.options.get("use_rslora") else rank)


def _is_table(name: str) -> bool:
    """Tells whether a tensor changes only the input or only the output embeddings. Trainable tokens change both."""
    return bool(re.fullmatch(rf"((.*\.)?({'|'.join(_INPUT_TABLES)})|lm_head)\.(weight|lora_.*)", name))
