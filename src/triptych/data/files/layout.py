"""Decides which files of a folder are data, and to which split each belongs."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from triptych._support.ownership import without_runs
from triptych.data.files.archives import is_archive, plain_name, unpacked
from triptych.data.files.kinds import is_table, suffix_of
from triptych.data.files.reading import Reading
from triptych.errors import listing, require

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_FOLDER_WORDS = {
    **_SPLIT_WORDS,
    **dict.fromkeys(["trainval", "trn"], "train"),
    **dict.fromkeys(["validate", "validating", "develop", "development", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["tests", "tst", "holdout", "heldout"], "test"),
}
_FILLER = "(?:data|sets?|splits?|images?|imgs?|files?|folder|dir|samples?|docs?|texts?)*"
_FOLDER_WORD = re.compile(f"{_FILLER}({'|'.join(_FOLDER_WORDS)}){_FILLER}")
_JUNK_FILES = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|thumbs\.db|desktop\.ini|cache-[0-9a-f]{16}.*\.arrow", re.IGNORECASE
)
_TOOL_FOLDERS = re.compile(
    r"\.(_.*|git.*|hg|svn|dvc|idea|vscode|v?env|cache|.*_cache|ipynb_checkpoints|huggingface|thumbnails|trash.*|@.*"
    r"|appledouble|ds_store|spotlight.*|fseventsd|temporaryitems|documentrevisions.*)",
    re.IGNORECASE,
)
_PAPERWORK = re.compile(
    r"(readme|licen[sc]e|citation|dataset_(infos?|dict))(\.\w+)?|(sample[_ -]?submission|submission[_-]format).*",
    re.IGNORECASE,
)
_MOST_WRAPPERS = 8
SCRIPTS = frozenset({".py", ".sh", ".yaml", ".yml", ".ipynb"})


def entries(folder: Path) -> list[Path]:
    """Lists a folder sorted by name, without hidden files and what operating systems leave behind."""
    found = (entry for entry in without_runs(folder) if not _JUNK_FILES.fullmatch(entry.name))
    return sorted(found, key=lambda entry: os.path.normcase(entry.name))


def dot_folders(folder: Path) -> list[Path]:
    """Lists the hidden folders that no known program leaves behind, since a class may be called `.NET`."""
    hidden = (entry for entry in without_runs(folder) if entry.name.startswith("."))
    return sorted(entry for entry in hidden if not _TOOL_FOLDERS.fullmatch(entry.name) and entry.is_dir())


def is_paperwork(file: Path) -> bool:
    # `save_to_disk` writes both.
    is_state = file.name == "state.json" and file.with_name("dataset_info.json").is_file()
    return is_state or bool(_PAPERWORK.fullmatch(file.name))


def data_entries(folder: Path) -> list[Path]:
    """Lists a folder as `entries` does, but without a README or licence, or notes and scripts beside other data."""
    content = [entry for entry in entries(folder) if entry.is_dir() or not is_paperwork(entry)]
    data = [entry for entry in content if entry.is_dir() or entry.suffix.lower() not in {".md", *SCRIPTS}]
    return data or [entry for entry in content if entry.suffix.lower() == ".md"] or content


def walk(path: Path, dotted: bool = False, _above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yields the file itself, or every file below a folder, sorted by name. It follows links, but not in a circle."""
    if not path.is_dir():
        yield path
    elif (real := os.path.realpath(path)) not in _above:
        for entry in entries(path) + (dot_folders(path) if dotted else []):
            yield from walk(entry, dotted, _above | {real})


def split_named(name: str) -> str | None:
    """Returns the split that a name such as `dev.csv` or `train-00001-of-00002.parquet` mentions."""
    words = re.findall("[a-z]+", name.lower())
    if words and words[-1] in ("sgm", "xml"):  # WMT names its files like newstest2014, and IWSLT like tst2010.
        words = [re.sub("^news|^wmt", "", word).replace("tst", "test") for word in words]
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def sections_by_split(names: Iterable[str]) -> dict[str, str]:
    """Maps each split to the sheet or key that is named for that split and for nothing else."""
    named = {found[0]: name for name in reversed(list(names)) if not (found := folder_split(Path(name)))[1]}
    return {split: named[split] for split in SPLITS if split in named}


def innermost(path: Path, reading: Reading, classes: Collection[str] | None = (), *, wrappers: bool = True) -> Path:
    """Descends into archives and, with `wrappers`, into folders that hold only another folder, to reach the data.

    A folder that is named for one of the `classes` is no wrapper. In a task without classes, any folder may be one.
    """
    is_unpacked = False
    for _ in range(_MOST_WRAPPERS):
        if is_archive(path):
            path, is_unpacked = unpacked(path, reading.is_former), True
        content = data_entries(path) if path.is_dir() else []
        if len(content) != 1 or content[0].name in (classes or ()):
            break
        if classes is not None and not reading.is_former and content[0].is_dir() and dot_folders(path):
            break
        if not (is_unpacked or is_archive(content[0]) or (wrappers and _is_wrapper(content[0], classes is not None))):
            break
        path = content[0]
    return path


def _is_wrapper(entry: Path, may_be_class: bool) -> bool:
    if not entry.is_dir():
        return False
    split, rest = folder_split(entry)
    return (
        not (split and not rest) if not may_be_class or _holds_a_split(entry) else not rest and entry.name[0].isalpha()
    )


def without_companions(files: list[Path]) -> list[Path]:
    """Leaves out files such as `test_labels.csv`, which a finished competition ships beside `test.csv`."""
    keys = {f"{Path(plain_name(file)).stem.lower()}_labels" for file in files}
    return [file for file in files if Path(plain_name(file)).stem.lower() not in keys]


def folder_split(folder: Path) -> tuple[str | None, str]:
    """Returns the split in a folder's name, and the name's other words: "" for `TrainingSet`, "seg" for `seg_train`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=h[eo]ld)[ _-]out", "out", name))
    splits = [_FOLDER_WORDS[found[1]] for found in map(_FOLDER_WORD.fullmatch, words) if found]
    rest = [word for word in words if not _FOLDER_WORD.fullmatch(word) and not re.fullmatch(_FILLER, word)]
    return next(iter(splits), None), " ".join(rest)


@lru_cache(256)
def split_of_value(text: str) -> str | None:
    """Returns the split that a cell names, if it says nothing else. A competition's public test set is validation."""
    split, rest = folder_split(Path(re.sub(r"\.(csv|tsv|txt|jsonl?|parquet|xlsx)$", "", text[:40]).replace("/", " ")))
    if (split, rest) == ("test", "public"):
        return "validation"
    return split if rest in ("", "private") else None


def find_splits(path: Path, reading: Reading) -> dict[str, list[Path]]:
    """Finds the files or folders of each split in a folder. Data that comes in one piece is all `train`."""
    content = data_entries(path)
    require(content or dot_folders(path), f"{path} holds no data.")
    if len(content) == 1 and content[0].is_dir() and content[0].name.lower() in ("data", path.name.lower()):
        return find_splits(content[0], reading)
    files = _by_split([entry for entry in content if not entry.is_dir()])
    folders = _split_folders(content)
    splits = files if "train" in files or not folders else folders
    if "train" not in splits and (not splits or sum(map(len, splits.values())) < len(content)):
        return {"train": [path]}
    return {
        split: [_unwrapped(innermost(part, reading) if is_archive(part) else part) for part in found]
        for split, found in splits.items()
    }


def require_shards(paths: list[Path]) -> None:
    """Refuses several files for one split, unless their names differ only in numbers, as those of shards do."""
    require(
        len({re.sub(r"\d+(-[0-9a-f]{16})?", "", path.name.lower()) for path in paths}) <= 1,
        f"{paths[0].parent} holds {listing(path.name for path in paths)}, and it is unclear which to read: "
        "give one file, or name them train, validation and test.",
    )


def _by_split(paths: list[Path]) -> dict[str, list[Path]]:
    named = {path: split_named(path.name) for path in paths}
    return {split: found for split in SPLITS if (found := [path for path in paths if named[path] == split])}


def _split_folders(content: list[Path]) -> dict[str, list[Path]]:
    """Finds the folders that are splits. A name alone is not enough, as "train" and "test tube" can be classes."""
    folders = [entry for entry in content if entry.is_dir()]
    exact = [folder for folder in folders if folder.name.lower() in _SPLIT_WORDS]
    usual = _by_split(exact) if any(map(_holds_a_split, exact)) else {}
    # Beside a table, `train_images` holds the images that it names.
    if ("train" in usual and len(usual) > 1) or any(map(is_table, content)):
        return usual
    named = {folder: name for folder in folders if (name := folder_split(folder))[0]}
    # A name with other words needs a partner with the same ones, as in `news-train` and `news-test`.
    sure = [
        folder
        for folder, (split, rest) in named.items()
        if not rest or any(other != split and same == rest for other, same in named.values())
    ]
    chosen = folders if len(named) == len(folders) and all(map(_holds_a_split, folders)) else sure
    splits = {
        split: [folder for folder in found if folder in exact] or found
        for split in SPLITS
        if (found := [folder for folder in chosen if named[folder][0] == split])
    }
    are_splits = any(map(_holds_a_split, chosen)) or (len(splits) > 1 and chosen == folders)
    return splits if "train" in splits and are_splits else usual


def _unwrapped(path: Path) -> Path:
    """Skips a doubled folder, as in `training_set/training_set/cats`, which unpacking an archive often leaves."""
    content = data_entries(path) if path.is_dir() else []
    is_doubled = len(content) == 1 and content[0].is_dir() and content[0].name.lower() == path.name.lower()
    return content[0] if is_doubled else path


def _holds_a_split(folder: Path) -> bool:
    """Tells whether a folder holds classes, tables or the two sides of a corpus, and not simply examples."""
    content = data_entries(folder)
    is_corpus = len(content) == 2 and (len({suffix_of(entry) for entry in content}) == 2 or len(content[0].stem) == 2)
    return is_corpus or any(entry.is_dir() or is_table(entry) for entry in content)
