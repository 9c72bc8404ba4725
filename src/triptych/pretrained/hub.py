"""Gets a model's files from the Hugging Face Hub, or from the local cache when the Hub does not answer."""

import logging
import textwrap
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from functools import cache
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors

from triptych.errors import InputError, require
from triptych.pretrained.adapters import ADAPTER_FILE, ADAPTER_WEIGHT_FILES
from triptych.pretrained.generation import GENERATION_FILE
from triptych.pretrained.published import MODULES_FILE, POOLING_FILE, PROCESSOR_FILE, Published, family_of
from triptych.pretrained.vocabulary import SETTINGS_FILE, TOKENIZER_FILES, VOCABULARY_FILES
from triptych.pretrained.weights import WEIGHT_FILES, weight_files

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 5
_CONFIG_FILES = ("config.json", ADAPTER_FILE)
_SMALL_FILES = (*TOKENIZER_FILES, PROCESSOR_FILE, GENERATION_FILE, POOLING_FILE, "*sentence_*.json", *_CONFIG_FILES)
"""Files that match these glob patterns are downloaded before the weights."""


@cache
def fetch(name: str, revision: str | None = None) -> Path:
    """Returns the folder of a Hub model, and downloads only the files that the cache lacks."""
    return _fetched(name, revision, _download, _has_weights)


@cache
def fetch_tokenizer(name: str) -> Path:
    """Returns a folder with a Hub model's tokenizer. The model may be of any family, or have no weights."""
    return _fetched(name, None, _download_tokenizer, lambda folder: any(any(folder.glob(n)) for n in VOCABULARY_FILES))


def _fetched(
    name: str, revision: str | None, download: Callable[[str, str | None], Path], is_whole: Callable[[Path], bool]
) -> Path:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return download(name, revision)
    except InputError:
        raise
    except errors.HFValidationError as error:
        raise InputError(f"{name} is neither a folder nor a Hugging Face id.") from error
    # The hub's clients raise many unrelated types.
    except Exception as error:
        for file in (*_CONFIG_FILES, SETTINGS_FILE):
            cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
            if isinstance(cached, str) and is_whole(Path(cached).parent):
                return Path(cached).parent
        raise InputError(f"{name} is not a folder here, {_why_not_fetched(error)}") from error


def _list_files(name: str, revision: str | None) -> list[str]:
    """Call it first: it fails fast when offline, whereas a download retries for minutes."""
    listed = huggingface_hub.model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
    return [file.rfilename for file in listed.siblings or []]


def _matching(files: list[str], patterns: Iterable[str]) -> list[str]:
    return [file for own in patterns for file in files if own.count("/") == file.count("/") and fnmatch(file, own)]


def _download_tokenizer(name: str, revision: str | None) -> Path:
    files = _list_files(name, revision)
    vocabularies = _matching(files, VOCABULARY_FILES)
    require(vocabularies, f"{name} has no tokenizer.")
    # The vocabulary comes last, so a copy that has it has everything.
    first, *rest = sorted(_matching(files, ["config.json", *TOKENIZER_FILES]), key=vocabularies.__contains__)
    folder = Path(huggingface_hub.hf_hub_download(name, first, revision=revision)).parent
    for file in rest:
        huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    return folder


def _download(name: str, revision: str | None) -> Path:
    files = _list_files(name, revision)
    first = _first_among(_CONFIG_FILES, files)
    require(first, f"{name} has no config.json, so it is not a model of the transformers library.")
    folder = Path(huggingface_hub.hf_hub_download(name, first[0], revision=revision)).parent

    def download(wanted: Iterable[str]) -> None:
        for file in wanted:  # The folder is named after its commit, and all files must come from that one.
            huggingface_hub.hf_hub_download(name, file, revision=folder.name)

    if "config.json" in files:
        family_of(Published(name, folder))
    download(_first_among([MODULES_FILE], files))
    wanted = _matching(files, _SMALL_FILES)
    for module in Published(name, folder).read(MODULES_FILE):
        if module["path"]:
            for choices in (["config.json"], WEIGHT_FILES):
                wanted += _first_among((str(PurePosixPath(module["path"], file)) for file in choices), files)
    weights = _first_among(ADAPTER_WEIGHT_FILES, files) + _first_among(WEIGHT_FILES, files)
    require(weights, f"{name} has no {WEIGHT_FILES[0]}.")
    stem, suffix = weights[-1].split(".")[:2]
    shards = [file for file in files if weights[-1].endswith(".json") and fnmatch(file, f"{stem}-*.{suffix}")]
    # The weights come last, so a copy that has them has everything.
    if missing := [file for file in dict.fromkeys([*wanted, *weights, *shards]) if not (folder / file).exists()]:
        logger.info(f"Downloading {name}")
        download(missing)
    return folder


def _first_among(choices: Iterable[str], files: list[str]) -> list[str]:
    return [file for file in choices if file in files][:1]


def _has_weights(folder: Path) -> bool:
    return bool(weight_files(folder)) or any((folder / file).is_file() for file in ADAPTER_WEIGHT_FILES)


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
