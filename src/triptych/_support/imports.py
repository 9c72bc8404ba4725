"""Finds the modules that a file imports, directly or not, by parsing it. No module is run."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Module(NamedTuple):
    name: str
    file: Path
    is_package: bool

    @property
    def is_ours(self) -> bool:
        return self.name.partition(".")[0] == "triptych"

    @property
    def is_library(self) -> bool:
        return not self.is_ours and not _LIBRARY_FOLDERS.isdisjoint(self.file.parts)

    @property
    def is_users(self) -> bool:
        return not self.is_ours and not self.is_library


def imported_files(text: bytes, package: str | None) -> dict[Path, bytes]:
    """Returns the user's own files that the code in `text` imports, with their contents. `package` is that code's."""
    modules = find_modules(imported_names(text, package), lambda module: module.is_users)
    return {module.file: module.file.read_bytes() for module in modules if module.is_users}


def find_modules(names: Iterable[str], follows: Callable[[Module], bool], folder: Path | None = None) -> set[Module]:
    """Finds the modules that importing `names` would load, and recurses into each one for which `follows` is true.

    A name that is not on `sys.path` is looked for in the importing file's `folder`, which code may add at run time.
    """
    found: set[Module] = set()
    pending = [(name, folder) for name in names]
    seen = set(pending)
    while pending:
        for module in set(_modules_along(*pending.pop())) - found:
            found.add(module)
            if module.file.suffix == ".py" and follows(module):
                package = module.name if module.is_package else module.name.rpartition(".")[0]
                beside = module.file.parent if module.is_users else None
                new = {(name, beside) for name in imported_names(module.file.read_bytes(), package)} - seen
                seen |= new
                pending += new
    return found


@lru_cache(1024)
def imported_names(text: bytes, package: str | None) -> frozenset[str]:
    """Returns the absolute names that the code imports, also inside functions and by calls of `import_module`."""
    names = set()
    with suppress(SyntaxError, ValueError):  # An import in a branch that never runs may name a broken file.
        for name in _written_names(ast.parse(text), has_calls=b"import_module" in text or b"__import__" in text):
            with suppress(ImportError):
                names.add(importlib.util.resolve_name(name, package))
    return frozenset(names)


def _written_names(tree: ast.AST, *, has_calls: bool) -> Iterator[str]:
    pending = [tree]
    while pending:
        match node := pending.pop():
            case ast.expr() if not has_calls:  # Most nodes are expressions, and walking them takes most of the time.
                pass
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                yield from ("." * level + ".".join(filter(None, [module, alias.name])) for alias in aliases)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield name
            case ast.If(ast.Name("TYPE_CHECKING"), _, otherwise):
                pending += otherwise
            case _:
                pending += ast.iter_child_nodes(node)


def _modules_along(name: str, folder: Path | None) -> Iterator[Module]:
    """Yields each package along a dotted name, and then the module itself."""
    parts = name.split(".")
    spec = _top_level(parts[0], folder)
    for count in range(1, len(parts) + 1):
        if spec is None:
            return
        places = list(spec.submodule_search_locations or ())
        if spec.origin and Path(spec.origin).is_file():
            yield Module(".".join(parts[:count]), Path(spec.origin), bool(places))
        # Only the last part is looked up, since a namespace package's full name needs its parent to be imported.
        spec = PathFinder.find_spec(parts[count], places) if places and count < len(parts) else None


def _top_level(name: str, folder: Path | None) -> ModuleSpec | None:
    if name == "__main__" or name in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # It was loaded without a spec.
        return ModuleSpec(name, None, origin=getattr(sys.modules.get(name), "__file__", None))
    return spec or (PathFinder.find_spec(name, [str(folder)]) if folder else None)
