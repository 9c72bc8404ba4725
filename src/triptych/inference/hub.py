"""Getting a model's files from the Hugging Face Hub, or from its cache when the hub does not answer."""

import logging
import textwrap
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from triptych.errors import InputError, require
from triptych.inference.generation import GENERATION_FILE
from triptych.inference.published import MODULES_FILE, POOLING_FILE, PROCESSOR_FILE, Published, family_of
from triptych.inference.vocabulary import PIECE_FILES, SETTINGS_FILES, TOKENIZER_FILES
from triptych.inference.weights import WEIGHT_FILES, weight_files

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 5
_SMALL_FILES = [
    *(*TOKENIZER_FILES, "merges.txt", *PIECE_FILES, *SETTINGS_FILES),
    *(PROCESSOR_FILE, POOLING_FILE, MODULES_FILE, GENERATION_FILE),
]


@cache
def fetch(name: str) -> Path:
    """Downloads only what the cache lacks."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _download(name)
    except InputError:
        raise
    except errors.HFValidationError as error:
        raise InputError(f"{name} is neither a folder nor a Hugging Face id.") from error
    # The hub's clients raise many unrelated types.
    except Exception as error:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and weight_files(Path(config).parent):
            return Path(config).parent
        raise InputError(f"{name} is not a folder here, {_why_not_fetched(error)}") from error


def _download(name: str) -> Path:
    # Asked first because it alone gives up quickly: a download retries for minutes.
    files = [file.rfilename for file in huggingface_hub.model_info(name, timeout=_SECONDS_TO_ANSWER).siblings or []]
    require("config.json" in files, f"{name} has no config.json, so it is not a model of the transformers library.")
    folder = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
    family_of(Published(name, folder))
    weights = next((file for file in WEIGHT_FILES if file in files), "")
    require(weights, f"{name} has no {WEIGHT_FILES[0]}.")
    stem, suffix = weights.split(".")[:2]
    shards = [file for file in files if weights.endswith(".json") and fnmatch(file, f"{stem}-*.{suffix}")]
    # The weights come last, so a copy that has them has everything.
    if missing := [
        file for file in (*_SMALL_FILES, weights, *shards) if file in files and not (folder / file).exists()
    ]:
        logger.info(f"Downloading {name}")
        for file in missing:
            huggingface_hub.hf_hub_download(name, file)
    return folder


def _why_not_fetched(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "and on the Hugging Face Hub it is gated: accept its terms there, and run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "and the Hugging Face Hub has no such model."
    cause = textwrap.shorten(str(error), 120, placeholder="…") or type(error).__name__
    return (
        f"has no cached copy, and cannot be fetched from the Hugging Face Hub ({cause}). "
        "Check the name and the network, or give a folder that holds the model."
    )
