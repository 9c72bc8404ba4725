"""Recovers the source of a class that has no module, such as one from a notebook, with all that it refers to."""

import ast
import dataclasses
import dis
import inspect
import linecache
import sys
import textwrap
import time
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from triptych.errors import InputError, require

_PLAIN = str | int | float | tuple | list | dict | None
STARTED = time.time()


def find_import(thing: object) -> tuple[types.ModuleType, str] | None:
    """Finds the module that an object can be imported from, and its name there.

    A script does not count, since importing it would run it.
    """
    # An instance does not know its module, but the classes that it holds do.
    for holder in [thing, *getattr(thing, "__dict__", {}).values()]:
        module = sys.modules.get(getattr(holder, "__module__", None) or "")
        if module and module.__name__ != "__main__" and getattr(module, "__file__", None):
            for name, value in vars(module).items():
                if value is thing:
                    return module, name
    return None


def require_unedited(things: Iterable[object]) -> None:
    """Refuses classes and functions whose file no longer has the code that Python has loaded from it."""
    codes = [function.__code__ for thing in things for function in _functions(thing)]
    for file in map(Path, {code.co_filename for code in codes}):
        if file.is_file() and file.stat().st_mtime > STARTED:
            written = set(_all_code(compile(file.read_bytes(), file, "exec", dont_inherit=True)))
            is_current = all(code in written for code in codes if Path(code.co_filename) == file)
            require(is_current, f"{file} has been edited since it was imported: reload it, and use its new classes.")


def require_module_unedited(module: types.ModuleType) -> None:
    require_unedited(thing for thing in vars(module).values() if getattr(thing, "__module__", None) == module.__name__)


def require_as_written(kind: type) -> None:
    """Refuses an imported class whose plain attributes were set afterwards, which another process would not see."""
    for base in filter(find_import, kind.__mro__):
        with suppress(OSError, TypeError):  # It has no source.
            file = inspect.getsource(sys.modules[base.__module__])
            for statement in ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body:  # type: ignore[attr-defined]
                match statement:
                    case ast.Assign([ast.Name(name)], ast.Constant(value)) | ast.AnnAssign(
                        ast.Name(name), _, ast.Constant(value)
                    ):
                        where, held = f"{base.__name__}.{name}", vars(base).get(name, value)
                        require(
                            not isinstance(held, _PLAIN) or held == value or where in file,
                            f"{where} is {held!r} here and {value!r} in its file, which a study's runs read: make it "
                            "an argument of the class, or edit the file.",
                        )


def standalone_source(name: str, thing: object) -> str:
    """Returns the source of a module that defines `thing` under `name`, and does nothing else."""
    statements: dict[str, str] = {}
    try:
        _define(name, thing, statements)
        exec(text := "\n\n".join(statements.values()) + "\n", {"__name__": __name__})
    except Exception as error:
        raise InputError(
            f"{name} cannot be copied into the run ({error}): put it in a file of its own, and import it from there."
        ) from error
    return text


def _define(name: str, value: Any, statements: dict[str, str]) -> None:
    """Adds a statement that binds `name` to `value`, after the statements that it needs."""
    if name in statements:
        return
    statements[name] = ""  # A definition may refer to itself.
    if inspect.ismodule(value):
        text = f"import {value.__name__} as {name}"
    elif isinstance(value, _PLAIN):
        text = f"{name} = {value!r}"
    elif imported := find_import(value):
        text = f"from {imported[0].__name__} import {imported[1]} as {name}"
    elif inspect.isclass(value) or inspect.isfunction(value):
        text, scope = _definition(value)
        for used in _global_names(compile(text, name, "exec", dont_inherit=True)):
            if used in scope and not used.startswith("__"):
                _define(used, scope[used], statements)
        # A class's attributes may have been set after its text, or from a variable that has changed since.
        if inspect.isclass(value):
            for key, held in vars(value).items():
                with suppress(ValueError, SyntaxError):
                    if not key.startswith("_") and isinstance(held, _PLAIN) and ast.literal_eval(repr(held)) == held:
                        text += f"\n{value.__name__}.{key} = {held!r}"
        if name != value.__name__:
            text += f"\n{name} = {value.__name__}"
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        for key, part in {"type": type(value), **parts}.items():
            _define(f"{name}_{key}", part, statements)
        text = f"{name} = {name}_type({', '.join(f'{key}={name}_{key}' for key in parts)})"
    else:
        raise ValueError(f"it uses {name}, which is a {type(value).__name__}")
    del statements[name]
    statements[name] = text


def _definition(thing: Any) -> tuple[str, dict[str, Any]]:
    """Returns the source of a class or function, and the names that it can see."""
    functions = [function for function in _functions(thing) if linecache.getlines(function.__code__.co_filename)]
    scope = vars(sys.modules[thing.__module__]) | {base.__name__: base for base in getattr(thing, "__bases__", [])}
    for function in functions:
        scope |= inspect.getclosurevars(function).nonlocals
    # A class without methods does not say where it is from. A notebook keeps its cells in linecache, the newest last.
    cells = [name for name, entry in reversed(linecache.cache.items()) if len(entry) > 1 and entry[1] is None]
    places: list[tuple[str, int | None]] = [(f.__code__.co_filename, f.__code__.co_firstlineno) for f in functions]
    for file, line in places or [(file, None) for file in [scope.get("__file__", ""), *cells]]:
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == thing.__name__:
                first = min(part.lineno for part in [node, *node.decorator_list])
                if line is None or first <= line <= (node.end_lineno or first):
                    return ast.unparse(node), scope
    raise ValueError(f"Python has not kept the text of {thing.__name__}")


def _functions(thing: Any) -> list[types.FunctionType]:
    """Returns a class's own methods, or the function itself."""
    members = map(inspect.unwrap, filter(callable, vars(thing).values() if inspect.isclass(thing) else [thing]))
    return [member for member in members if inspect.isfunction(member) and member.__module__ == thing.__module__]


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _all_code(inner)


def _global_names(code: types.CodeType) -> Iterator[str]:
    steps = (step for part in _all_code(code) for step in dis.get_instructions(part))
    return (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
