import hashlib
from dataclasses import asdict, dataclass
from typing import Any

from triptych.preprocessing.tokenizer import Tokenizer


@dataclass(frozen=True)
class Inherited:
    """The preprocessing of the model that a run starts from. New data must be prepared the same way."""

    description: Any
    tokenizer: Tokenizer | None

    @property
    def identity(self) -> dict[str, Any]:
        """What of it changes the prepared data."""
        described = asdict(self.description)
        identity = {name: described.get(name) for name in ("control", "prefix", "source_lang", "target_lang")}
        if self.tokenizer:
            return identity | {"tokenizer": hashlib.sha256(self.tokenizer.to_json().encode()).hexdigest()}
        return {name: value for name, value in described["image"].items() if name != "size"}
