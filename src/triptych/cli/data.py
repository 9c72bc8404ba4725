import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.cli.configs import config_parser, load_config, read_layers
from triptych.cli.memo import Watched, recall, remember
from triptych.data.summary import print_full_summary, warn_about
from triptych.registry import code_in
from triptych.storage.config_files import flatten

if TYPE_CHECKING:
    from triptych.data.loader import PlannedData
    from triptych.runs.config import Config

_MOST_WATCHED = 200_000
"""With more files, looking at them takes longer than the imports that a remembered summary saves."""


def main(arguments: list[str]) -> None:
    parser = config_parser("data", "Shows what training would read, without training.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, overrides = parser.parse_known_args(arguments)
    layers = read_layers(options)
    question = ["data", layers, [type(layer).__name__ for layer in layers], overrides, Path.cwd(), Path.home()]
    if options.help or options.print_config or not (summary := recall(question)):
        words = [word for flag in overrides for word in flag.split("=", 1)]
        words += [value for layer in layers for value in flatten(layer).values() if isinstance(value, str)]
        summary = _summary(load_config(parser, options, overrides, layers), question, words)
    if options.json:
        print(json.dumps(summary, ensure_ascii=False))
    else:
        print_full_summary(summary)
    warn_about(summary)


def _summary(config: "Config", question: object, words: list[str]) -> dict[str, Any]:
    """`words` are the settings' values, as they were typed."""
    from triptych.runs.unused import check_used, unused_settings

    data, is_foreign = config.build_data(), code_in(config.settings) or config.settings["model"].get("pretrained")
    watched = None if is_foreign else _watch(data, words)
    check_used(config, data)
    summary = data.summary
    if watched and not unused_settings(config, data):
        prepared = (path for member in data.members.values() for path in [member.folder, *member.folder.rglob("*")])
        remember(question, summary, watched, Watched.now(prepared))
    return summary


def _watch(data: "PlannedData", words: list[str]) -> Watched | None:
    """All of its sources, or none."""
    paths = set[Path]()
    for path in _sources(data):
        if path is None or len(paths) >= _MOST_WATCHED:
            return None
        paths.add(path)
    return Watched.now([*paths, *_as_typed(words)])


def _as_typed(words: list[str]) -> Iterator[str]:
    """A config holds where a link leads, and not the link. And a file may hold a whole section of settings."""
    for path in map(os.path.expanduser, words):
        if os.path.lexists(path):
            yield path
        elif os.sep in path:  # The stem of a corpus's two sides.
            yield path.rpartition(os.sep)[0]


def _sources(data: "PlannedData") -> Iterator[Path | None]:
    """Where a change could change the data. None stands for a source that is not on this machine."""
    for member in data.members.values():
        root, reader = Path(member.options.path).expanduser(), member.reader()
        if root.exists():
            yield from (root, root.parent)
            for folder, _, names in os.walk(root, followlinks=True):
                yield from (Path(folder, name) for name in ("", *names))
        elif next(iter(reader.files()), None) is None:
            yield None
        for file in reader.files():
            yield from (file, file.parent)
