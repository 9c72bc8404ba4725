"""Resolves `--data.path` to a bundled sample, local files or a data set on the Hub."""

import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from triptych._support import atomic
from triptych._support.places import SAMPLES, cache_root
from triptych.data.cache import cache_key
from triptych.data.files.archives import unpacked_root
from triptych.data.files.formats import sections
from triptych.data.files.kinds import WORKBOOKS, suffix_of
from triptych.data.files.layout import (
    SPLITS,
    data_entries,
    entries,
    find_splits,
    innermost,
    sections_by_split,
    split_named,
    walk,
)
from triptych.data.files.reading import Reading
from triptych.data.files.table import Table
from triptych.data.options import DataOptions
from triptych.errors import InputError, listing, require

Part = Path | Table


@dataclass(frozen=True)
class Source:
    parts: dict[str, Sequence[Part]]
    """The files, folders or tables of each split."""
    versions: Sequence[str] = ()
    """These strings go into the cache key: the tables' fingerprints, or the names of the files beside the parts."""
    folder: Path | None = None
    """The folder in which the parts were found."""
    sections: Mapping[str, str] = field(default_factory=dict)
    """If one file holds all the splits, this maps each split to its sheet or key."""
    layout: Sequence[str] = ()
    """These phrases describe the layout in the data's summary."""

    def files(self) -> Iterator[Path]:
        paths = (part for parts in self.parts.values() for part in parts if isinstance(part, Path))
        return (file for path in paths for file in walk(path, dotted=True))


def locate(
    options: DataOptions,
    reading: Reading,
    classes: Collection[str] | None = None,
    *,
    wrappers: bool = True,
    streams: bool = False,
) -> Source:
    """Finds the parts of each split at `options.path`. `classes` and `wrappers` are passed to `innermost`.

    With `streams`, a hub's data set is downloaded only as far as it is read.
    """
    path = options.path
    if path.startswith("sample:"):
        names = [entry.name for entry in data_entries(SAMPLES) if entry.is_dir()]
        name = path.removeprefix("sample:")
        require(name in names, f"There is no sample {name!r}. The samples are {listing(names)}.")
        path = str(SAMPLES / name)
    local = Path(path).expanduser()
    if _has_hub_card(local):
        return _from_hub(str(local), options, streams)
    if local.exists():
        for key in ("subset", "test_split"):
            require(getattr(options, key) is None, f"data.{key} is for hub data sets, and {path} is not one.")
        inner = innermost(local, reading, classes, wrappers=wrappers and options.detect_layout)
        source = _in_folder(inner, reading) if inner.is_dir() else _in_file(inner, options, reading)
        root = next((above for above in [inner, *inner.parents] if above.parent.parent == unpacked_root()), None)
        # The outermost folder is kept, so that files beside a wrapper folder are reported as unread too.
        source = replace(source, folder=root or (local if local.is_dir() else None))
        return replace(source, layout=["an archive", *source.layout]) if root else source
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not re.search(r"\.[a-z]{2,7}$", path, re.IGNORECASE)
    require(looks_like_id and not local.parent.exists(), f"{path} does not exist: check --data.path.")
    return _from_hub(path, options, streams)


def fetched(name: str, address: str, title: str, part: slice = slice(None)) -> Path:
    """Downloads `address` into the cache once, keeping only that `part` of its bytes, and returns the file."""
    path = cache_root() / name
    if not path.is_file():
        import requests

        try:
            response = requests.get(address, timeout=30)
            response.raise_for_status()
        except requests.RequestException as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{title} cannot be downloaded ({cause}): give a copy as --data.path.") from error
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as file:
            file.write(response.content[part])
    return path


def _in_folder(folder: Path, reading: Reading) -> Source:
    parts = find_splits(folder, reading)
    beside = [file.name for file in entries(folder) if not file.is_dir()]
    return Source(dict(parts), beside, layout=["splits by their names"] if len(parts) > 1 else [])


def _in_file(file: Path, options: DataOptions, reading: Reading) -> Source:
    is_workbook = suffix_of(file) in WORKBOOKS
    is_chosen = is_workbook and (options.sheet or not options.detect_layout)
    names = [] if is_chosen else sections(file, reading)
    # A workbook's only sheet is its data, whatever it is called.
    if len(named := sections_by_split(names)) <= is_workbook:
        return Source({"train": [file]})
    layout = f"splits by its {'sheets' if is_workbook else 'keys'}"
    if unused := [name for name in names if name not in named.values()]:
        layout += f", without {listing(unused)}"
    return Source({split: [file] for split in named}, sections=named, layout=[layout])


def _has_hub_card(folder: Path) -> bool:
    """Tells whether a folder is a copy of a Hub repository, whose README says which files make up each split."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"---\s(?:(?!\n---).)*?\bconfigs:", card.read_bytes(), re.DOTALL))


def _from_hub(name: str, options: DataOptions, streams: bool) -> Source:
    import datasets

    from triptych.data.files.arrow import dataset_table, streamed_table

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    versions: list[str] = []
    subset, test, converted = options.subset, options.test_split, None
    try:
        if streams or Path(name).is_dir():
            files = datasets.load_dataset_builder(name, subset).config.data_files or {}
            paths = list(itertools.chain.from_iterable(files.values()))
            versions = paths  # The hub's addresses name their commit.
        if Path(name).is_dir():
            # `datasets` knows a local folder by its name and card alone, so each state of its files gets its own cache.
            versions = [cache_key(list(map(str, files)), map(Path, paths))]
            converted = str(Path(datasets.config.HF_DATASETS_CACHE, "triptych", *versions))
        loaded = datasets.load_dataset(name, subset, cache_dir=converted, streaming=streams)
    # The hub's clients raise many unrelated types.
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        what = "cannot be read" if Path(name).exists() else "does not exist here, and cannot be loaded from the hub"
        raise InputError(f"{name} {what} ({cause}): check --data.path and --data.subset.") from error
    parts: dict[str, Sequence[Part]] = {}
    layout = []
    require(test in (None, *loaded), f"data.test_split is {test!r}, and {name} has the splits {listing(loaded)}.")
    for key in sorted(loaded, key=lambda key: (key != test, key not in SPLITS, key)):
        split = "test" if key == test else split_named(key)
        if split and split not in parts:
            parts[split] = [(streamed_table if streams else dataset_table)(f"{name} ({key})", loaded[key])]
        else:
            layout.append(f"without its split {key!r}")
    fingerprints = [] if streams else [dataset._fingerprint for dataset in loaded.values()]
    return Source(parts, [*versions, *fingerprints], layout=layout)
