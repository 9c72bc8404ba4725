"""Reading published weights, and accounting for every one of them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from triptych.errors import listing, require

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In order of preference."""
_BACKBONE = re.compile(r"^(bert|distilbert|transformer|vit)\.")


def weight_files(folder: Path) -> list[Path]:
    """The one file or all shards, or nothing if they are not all there."""
    for path in (folder / name for name in WEIGHT_FILES):
        if path.is_file() and path.suffix != ".json":
            return [path]
        if path.is_file():
            shards = {folder / Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()}
            return sorted(shards) if all(shard.is_file() for shard in shards) else []
    return []


class Weights:
    """Published tensors on their way to this project's names. Modules are named without the backbone's prefix."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.ours: dict[str, Tensor] = {}
        self._theirs = {
            _plain_name(key): tensor for file in weight_files(folder) for key, tensor in _read(file).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._theirs

    def take(self, name: str) -> Tensor:
        require(name in self, f"{self.name} lacks the weight {name}.")
        return self._theirs.pop(name).float()

    def move(self, modules: Mapping[str, str], ours: str = "", theirs: str = "", *, bias: bool = True) -> None:
        """`modules` maps our names to theirs, after the two prefixes."""
        for our_name, their_name in modules.items():
            for part in ("weight", "bias") if bias else ("weight",):
                self.ours[f"{ours}{our_name}.{part}"] = self.take(f"{theirs}{their_name}.{part}")

    def drop(self, pattern: str) -> None:
        """Leaves out those that have no part in the outputs, such as the head of pre-training."""
        self._theirs = {name: tensor for name, tensor in self._theirs.items() if not re.fullmatch(pattern, name)}

    def drop_copy(self, name: str, original: Tensor) -> None:
        """Leaves out a tied weight. One that differs from its original stays, and is reported as unused."""
        if name in self and torch.equal(self._theirs[name].float(), original):
            del self._theirs[name]

    def finish(self) -> dict[str, Tensor]:
        require(not self._theirs, f"{self.name} has weights that would be left unused: {listing(self._theirs, 4)}.")
        return self.ours


def _read(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    return torch.load(file, map_location="cpu", weights_only=True)


def _plain_name(name: str) -> str:
    # DistilBERT's blocks are under `transformer`, with or without its own prefix before that.
    name = _BACKBONE.sub("", _BACKBONE.sub("", name))
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
