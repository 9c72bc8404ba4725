"""Getting a model's files from the Hugging Face Hub, once."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from triptych.errors import InputError, require
from triptych.pretrained.families import family_of
from triptych.pretrained.published import Published
from triptych.pretrained.vit import PROCESSOR_FILE
from triptych.pretrained.vocabulary import TOKENIZER_FILES
from triptych.pretrained.weights import WEIGHT_FILES, weight_files

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 5
_PREPROCESSING = (*TOKENIZER_FILES, PROCESSOR_FILE)
_SMALL_FILES = [*_PREPROCESSING, "merges.txt", "tokenizer_config.json", "1_Pooling/config.json"]


def fetch(name: str) -> Path:
    """A whole copy in the cache is used as it is, without asking the hub for a newer one."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _cached(name) or _download(name)
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated: accept its terms on the hub, and run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(f"{name} is not a folder here, and the Hugging Face Hub has no such model.") from error
    # The hub's clients raise many unrelated types.
    except Exception as error:
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(
            f"{name} is not a folder here, has no cached copy, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, or give a folder that holds the model."
        ) from error


def _cached(name: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if weight_files(folder) and any((folder / file).is_file() for file in _PREPROCESSING) else None


def _download(name: str) -> Path:
    # Asked first because it alone gives up quickly: a download retries for minutes.
    files = {file.rfilename for file in huggingface_hub.model_info(name, timeout=_SECONDS_TO_ANSWER).siblings or []}
    require("config.json" in files, f"{name} has no config.json, so it is not a model of the transformers library.")
    family_of(Published(name, Path(huggingface_hub.hf_hub_download(name, "config.json")).parent))
    weights = next((file for file in WEIGHT_FILES if file in files), "")
    require(weights, f"{name} has no {WEIGHT_FILES[0]}.")
    stem, suffix = weights.split(".")[:2]
    logger.info(f"Downloading {name}")
    # The weights come last, so a copy that has them has everything.
    huggingface_hub.snapshot_download(name, allow_patterns=_SMALL_FILES)
    shards = [f"{stem}-*.{suffix}"] if weights.endswith(".json") else []
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=[weights, *shards]))
