"""What a checkpoint holds beside Lightning's own state, so that it loads without the config or the data."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from triptych.data.stored_tokenizer import tokenizer_from_json
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, require
from triptych.registry import TaskSpec, find_task, require_trust
from triptych.storage.checksums import require_whole_archive
from triptych.storage.config_files import find_moved_code
from triptych.storage.model_folder import StoredModel
from triptych.storage.run_folder import RunFolder
from triptych.storage.upgrade import upgrade_module
from triptych.training.acceleration import number_parameters_as_module_does
from triptych.training.fine_tuning import open_origin

_KEY = "triptych_module"


@dataclass(frozen=True)
class StoredData:
    """All that a module needs to know of its data, as a checkpoint keeps it."""

    spec: TaskSpec
    seed: int
    description: Any = None
    tokenizer: Tokenizer | None = None
    inherited: StoredModel | None = None
    new_parts: Sequence[str] = ()
    parts: Sequence["StoredData"] = ()


def as_plain_values(settings: Any) -> Any:
    return json.loads(json.dumps(asdict(settings)))


def as_config(kind: type, values: Any) -> Any:
    return TypeAdapter(kind).validate_python(values)


def save(module: Any, checkpoint: dict[str, Any]) -> None:
    start = module.start
    checkpoint[_KEY] = module.spec.stored | {
        "model": as_plain_values(module.config),
        "seed": module.seed,
        "members": {part.part_name: _stored_part(part) for part in module.parts},
        "temperatures": {part.part_name: part.scoring.temperature for part in module.parts},
        "network": module.accelerated.network_name,
        "facts": start.facts,
        "new_parts": start.new_parts,
        "base": start.base_digest,
        "family": start.family,
        "revisions": start.revisions,
    }
    if start.base_digest:
        for name in start.frozen_weights():
            checkpoint["state_dict"].pop(f"network.{name}", None)
            checkpoint["state_dict"].pop(f"average.{name}", None)
    # A subclass may have saved its arguments, and a checkpoint holds plain values only.
    key = module.CHECKPOINT_HYPER_PARAMS_KEY
    saved = checkpoint.get(key, {})
    checkpoint[key] = {name: saved[name] for name in saved.keys() - {"config", "data", "network"}}
    if module.device_mesh is None:
        for state, optimizer in zip(checkpoint.get("optimizer_states", []), module.trainer.optimizers, strict=False):
            number_parameters_as_module_does(state, optimizer.param_groups, module)


def _stored_part(module: Any) -> dict[str, Any]:
    tokenizer = module.tokenizer
    stored = {"description": as_plain_values(module.description), "tokenizer": tokenizer and tokenizer.to_json()}
    if tokenizer and tokenizer.original:
        # As a tensor, it is loaded with weights_only and is not read until it is needed.
        stored["original_tokenizer"] = torch.frombuffer(bytearray(tokenizer.original), dtype=torch.uint8)
    return stored


def restore(module: Any, checkpoint: dict[str, Any]) -> None:
    if not (stored := upgrade_module(checkpoint.get(_KEY))):
        return
    start, own = module.start, module.accelerated.network_name
    require(
        stored["network"] == own,
        f"This checkpoint is of a {stored['network']}, and the module has a {own}: pass one as `network=`.",
    )
    for part in module.parts:
        part.scoring.temperature = stored["temperatures"].get(part.part_name, 1.0)
    start.family, start.facts = stored["family"] or start.family, stored["facts"]
    start.revisions = stored["revisions"] or start.revisions
    require_same_base(module, checkpoint)
    if start.base_digest and "state_dict" in checkpoint:  # FSDP2 has loaded it already.
        checkpoint["state_dict"] = module.state_dict() | checkpoint["state_dict"]


def require_same_base(module: Any, checkpoint: dict[str, Any]) -> None:
    """A checkpoint of LoRA's adapters fits only the weights that they were trained on."""
    stored, base = upgrade_module(checkpoint[_KEY]), module.start.base_digest
    assert stored
    if stored["base"] != base or (base and stored["model"]["lora"] != as_plain_values(module.config.lora)):
        raise InputError(
            f"This checkpoint does not fit the weights of {stored['model'].get('pretrained')} as they now are, or "
            "these settings of model.lora."
        )


def read(path: Path, *, weights_only: bool, trust_code: bool) -> tuple[dict[str, Any], StoredData] | None:
    """Gives a checkpoint's `model` settings and what it knows of its data, or None if it has neither."""
    require_whole_archive(path)
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    if not (stored := upgrade_module(checkpoint.get(_KEY))):
        return None
    require_trust(stored, trust_code)
    run = RunFolder(path.parent.parent)
    find_moved_code(stored, run.path)
    spec, origin, parts = find_task(stored["task"], stored["task_sha256"]), None, []
    if stored["base"]:  # The checkpoint holds the adapters alone.
        origin = open_origin(stored["model"]["pretrained"], spec.name, run, trust_code=trust_code)
    for name, part in stored["members"].items():
        own = find_task(name) if name else spec
        description = as_config(own.description_type, part["description"])
        original = part["original_tokenizer"].numpy().tobytes() if "original_tokenizer" in part else None
        tokenizer = part["tokenizer"] and tokenizer_from_json(part["tokenizer"], original)
        parts.append(StoredData(own, stored["seed"], description, tokenizer, origin, stored["new_parts"]))
    return stored["model"], parts[0] if parts[0].spec is spec else StoredData(spec, stored["seed"], parts=parts)
