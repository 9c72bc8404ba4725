"""The user's other files that a file of theirs imports. They are found from its text, and none is run."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_OF_LIBRARIES = {"site-packages", "dist-packages"}


def imported_files(text: bytes, package: str | None) -> dict[Path, bytes]:
    """With their texts, and with those that they import in turn. `package` is that of the importing file."""
    found: dict[Path, bytes] = {}
    pending = [(text, package)]
    while pending:
        for spec in (spec for name in _names(*pending.pop()) for spec in _specs(name)):
            file = Path(spec.origin or "")
            if file.suffix == ".py" and file not in found and _OF_LIBRARIES.isdisjoint(file.parts) and file.is_file():
                found[file] = file.read_bytes()
                pending.append((found[file], spec.parent))
    return found


def _names(text: bytes, package: str | None) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # An import in a branch that never runs may name a broken file.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    place = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{place}.{alias.name}" for alias in node.names)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Of each package on the way to a name, and of its module."""
    top, *rest = name.split(".")
    if top in ("triptych", "__main__", *sys.stdlib_module_names):
        return
    with suppress(ImportError, ValueError, KeyError):
        spec = importlib.util.find_spec(top)
        while spec:
            yield spec
            places = spec.submodule_search_locations
            spec = PathFinder.find_spec(f"{spec.name}.{rest.pop(0)}", places) if rest and places else None
