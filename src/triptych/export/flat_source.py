"""Copies Python modules, with all of Triptych that they import, into one folder: transformers takes no sub-package."""

import ast
import importlib.util
from collections.abc import Mapping
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_TOP = """from triptych import core
from triptych.core import add_loss, log_scalar
from triptych.errors import InputError
"""
"""This stands for `triptych` itself, of which a user's layer can need only these names."""


def flat_modules(roots: Mapping[str, bytes]) -> dict[str, str]:
    """Takes the source of some modules by their new names. Returns them and what they need, with relative imports."""
    waiting, found = {name: importlib.util.decode_source(text) for name, text in roots.items()}, dict[str, str]()
    while waiting:
        name, text = waiting.popitem()
        found[name], needed = _with_relative_imports(text)
        for module in needed:
            if (own := _flat_name(module)) not in found:
                waiting[own] = _TOP if module == "triptych" else _file_of(module).read_text(encoding="utf-8")
    return found


def _flat_name(module: str) -> str:
    return module.replace(".", "_")


def _file_of(module: str) -> Path:
    place = _PACKAGE.joinpath(*module.split(".")[1:])
    return place / "__init__.py" if place.is_dir() else place.with_suffix(".py")


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "triptych"


def _with_relative_imports(text: str) -> tuple[str, set[str]]:
    """Rewrites each import of Triptych in its place, so that the rest keeps its comments and layout."""
    lines, needed = text.encode().splitlines(keepends=True), set[str]()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if statements := _relative(node, needed):
            assert node.end_lineno
            before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
            lines[node.lineno - 1 : node.end_lineno] = [before + "; ".join(statements).encode() + after]
    return b"".join(lines).decode(), needed


def _relative(node: ast.Import | ast.ImportFrom, needed: set[str]) -> list[str]:
    """Returns the statements that replace an import of Triptych, and adds the modules that they need."""

    def whole(module: str, name: str) -> str:
        needed.add(module)
        return f"from . import {_flat_name(module)} as {name}"

    if isinstance(node, ast.Import):
        if not any(_is_ours(alias.name) for alias in node.names):
            return []
        return [
            whole(*((alias.name, alias.asname) if alias.asname else ("triptych", "triptych")))
            if _is_ours(alias.name)
            else f"import {ast.unparse(alias)}"
            for alias in node.names
        ]
    if node.level or not _is_ours(node.module):
        return []
    modules = [alias for alias in node.names if _file_of(f"{node.module}.{alias.name}").is_file()]
    # On a disk that ignores case, a class would otherwise be taken for the module that holds it.
    modules = [alias for alias in modules if alias.name.islower()]
    statements = [whole(f"{node.module}.{alias.name}", alias.asname or alias.name) for alias in modules]
    if names := [ast.unparse(alias) for alias in node.names if alias not in modules]:
        needed.add(str(node.module))
        statements.append(f"from .{_flat_name(str(node.module))} import {', '.join(names)}")
    return statements
