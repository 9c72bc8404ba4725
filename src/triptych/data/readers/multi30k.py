"""Multi30k as its makers lower-cased and tokenised it, which is what published BLEU scores use."""

from pathlib import Path

import requests

from triptych import atomic
from triptych.data.cache import cache_root
from triptych.data.sources import Source
from triptych.errors import InputError

MULTI30K = "github:multi30k-tokenised"
_ADDRESS = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/tok"
_NAMES = {"train": "train", "validation": "val", "test": "test_2016_flickr"}


def multi30k_source() -> Source:
    return Source({split: [_fetched(split, side) for side in ("en", "de")] for split in _NAMES})


def _fetched(split: str, side: str) -> Path:
    path = cache_root() / "multi30k-tokenised" / f"{split}.{side}"
    if not path.is_file():
        try:
            response = requests.get(f"{_ADDRESS}/{_NAMES[split]}.lc.norm.tok.{side}", timeout=30)
            response.raise_for_status()
        except requests.RequestException as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"Multi30k cannot be downloaded ({cause}): give a copy as --data.path.") from error
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as file:
            file.write(response.content)
    return path
