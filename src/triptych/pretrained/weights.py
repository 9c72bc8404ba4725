"""Maps weights between published names and Triptych's. A family states each link once, for both directions."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from triptych.errors import listing, require
from triptych.pretrained.adapters import Adapter
from triptych.storage.checksums import read_tensors

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The first of these files that exists is used."""
_ABOVE_THE_BACKBONE = ("classifier.", "pre_classifier.", "head.", "lm_head.", "final_logits_bias")

Change = Callable[[Tensor], Tensor]
Conversion = Callable[..., Sequence[Tensor]]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Weights(ABC):
    """Receives a family's links between our weights and the published ones, named without the backbone's prefix."""

    @abstractmethod
    def link(self, ours: Sequence[str], theirs: Sequence[str], read: Conversion, write: Conversion) -> None:
        """`read` turns their tensors into ours, and `write` turns ours into theirs."""

    def pair(
        self, ours: str | list[str], theirs: str | list[str], read: Change = _unchanged, write: Change = _unchanged
    ) -> None:
        """Links one tensor. Either side may hold it as several equal blocks of rows."""
        own, other = ([names] if isinstance(names, str) else names for names in (ours, theirs))

        def converted(change: Change, count: int) -> Conversion:
            return lambda *parts: change(torch.cat(parts) if len(parts) > 1 else parts[0]).chunk(count)

        self.link(own, other, converted(read, len(own)), converted(write, len(other)))

    def move(self, modules: Mapping[str, str], ours: str = "", theirs: str = "", *, bias: bool = True) -> None:
        """Links whole modules. `modules` maps our names to theirs, and `ours` and `theirs` are their prefixes."""
        for our_name, their_name in modules.items():
            for part in ("weight", "bias") if bias else ("weight",):
                self.pair(f"{ours}{our_name}.{part}", f"{theirs}{their_name}.{part}")

    def __contains__(self, name: str) -> bool:
        """Tells whether the published model has an optional weight. An export has them all."""
        return True

    def drop(self, pattern: str) -> None:  # noqa: B027
        """Ignores published weights that do not affect the outputs, such as a pre-training head."""

    def drop_copies(self, original: str, *copies: str) -> None:  # noqa: B027
        """Ignores tied copies of a published weight. One that differs from its original is reported as unused."""


class Reading(Weights):
    def __init__(self, name: str, folder: Path, backbone: str) -> None:
        self._name, self._ours, self._used = name, dict[str, Tensor](), set[str]()
        self._theirs = {
            _current_name(key.removeprefix(backbone)): tensor
            for file in weight_files(folder)
            for key, tensor in read_tensors(file).items()
        }
        self._backbone = backbone

    def merge(self, adapter: Adapter, renamed: Mapping[str, str]) -> None:
        """Merges an adapter into the published weights. `renamed` is `Family.renamed`."""

        def saved_name(name: str) -> str:
            name = name.removeprefix(self._backbone)
            for pattern, saved in renamed.items():
                name = re.sub(pattern, saved, name)
            return name

        adapter.merge_into(self._theirs, saved_name)

    def link(self, ours: Sequence[str], theirs: Sequence[str], read: Conversion, write: Conversion) -> None:
        for name in theirs:
            require(name in self, f"{self._name} lacks the weight {name}.")
        self._used.update(theirs)
        self._ours.update(zip(ours, read(*(self._theirs[name].float() for name in theirs)), strict=True))

    def __contains__(self, name: str) -> bool:
        return name in self._theirs

    def drop(self, pattern: str) -> None:
        self._used.update(name for name in self._theirs if re.fullmatch(pattern, name))

    def drop_copies(self, original: str, *copies: str) -> None:
        self._used.update(name for name in copies if name in self and self._theirs[name].equal(self._theirs[original]))

    def finish(self) -> dict[str, Tensor]:
        unused = [name for name in self._theirs if name not in self._used]
        require(not unused, f"{self._name} has weights that would be left unused: {listing(unused, 4)}.")
        return self._ours


class Writing(Weights):
    def __init__(self, ours: Mapping[str, Tensor], backbone: str) -> None:
        self._ours, self._backbone, self._theirs, self._used = ours, backbone, dict[str, Tensor](), set[str]()

    def link(self, ours: Sequence[str], theirs: Sequence[str], read: Conversion, write: Conversion) -> None:
        self._used.update(ours)
        names = (name if name.startswith(_ABOVE_THE_BACKBONE) else self._backbone + name for name in theirs)
        self._theirs.update(zip(names, write(*(self._ours[name] for name in ours)), strict=True))

    def finish(self) -> dict[str, Tensor]:
        unused = [name for name in self._ours if name not in self._used]
        require(not unused, f"transformers has no place for the weights {listing(unused, 4)}.")
        # safetensors takes neither views nor tensors that share memory.
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in self._theirs.items()}


def weight_files(folder: Path) -> list[Path]:
    """Returns a folder's weights file or all of its shards, or [] if any is missing."""
    for path in (folder / name for name in WEIGHT_FILES):
        if path.is_file() and path.suffix != ".json":
            return [path]
        if path.is_file():
            shards = {folder / Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()}
            return sorted(shards) if all(shard.is_file() for shard in shards) else []
    return []


def _current_name(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
