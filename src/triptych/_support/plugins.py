"""Loads all of a user's code, which is given as FILE.py:Name, as module.Name, or as the object itself.

A run records the hash of the code that it started with, and keeps to that version whatever is edited later.
"""

import hashlib
import importlib
import inspect
import re
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from triptych._support import atomic
from triptych._support.imports import imported_files
from triptych._support.places import cache_root
from triptych._support.sections import Section
from triptych._support.source_text import find_import, require_module_unedited, require_unedited, standalone_source
from triptych.errors import InputError, require

Found = TypeVar("Found")
_TORCH_CLASS = re.compile(r"torch\.(optim(\.[a-z]+)?\.[A-Z]\w+|nn(\.modules\.loss)?\.\w+Loss)")


class Code(NamedTuple):
    module: types.ModuleType
    text: bytes
    sha256: str


_BY_HASH: dict[str, Code] = {}


@dataclass(frozen=True, kw_only=True)
class Plugin(Section):
    """A class of your own."""

    source: str | None = None
    """FILE.py:Class, or module.Class. Default: the built-in one."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the class."""
    sha256: str | None = None
    """The hash of the class's file. A run fills it in."""

    @classmethod
    def of(cls, thing: object) -> Self:
        """Names an object so that another process can find it. One from a script or notebook gets a file of its own."""
        module, name = find_import(thing) or (None, getattr(thing, "__name__", "SPEC"))
        if module and module.__package__:
            return cls(source=f"{module.__name__}.{name}")
        if module:
            path = Path(inspect.getfile(module)).resolve()
            # A file that was run from its bytes has no spec, and cannot be reloaded.
            known = (code.text for code in _BY_HASH.values() if code.module is module and not module.__spec__)
            text = next(known, None) or _text_of(module)
        else:
            if thing.__module__ != "__main__":
                require_unedited([thing])
            text, module = standalone_source(name, thing).encode(), types.ModuleType(name)
            setattr(module, name, thing)
            path = cache_root() / "code" / _hash(text)[:16] / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(path, text.decode())
        _BY_HASH[_hash(text)] = Code(module, text, _hash(text))
        return cls(source=f"{path}:{name}", sha256=_hash(text))

    @property
    def file(self) -> Path | None:
        """Returns the plugin's file, or None for a module that is imported by name."""
        place = split_source(self.source)[0] if self.source else ""
        return Path(place).expanduser() if place.endswith(".py") else None

    @property
    def symbol(self) -> str:
        return split_source(self.source or "")[1]

    def load(self) -> Code:
        """Runs the user's code, once for each version of it."""
        if self.sha256 in _BY_HASH:
            return _BY_HASH[self.sha256]
        place = split_source(self.source or "")[0]
        require(self.file is None or self.file.is_file(), f"{place} does not exist.")
        try:
            module = None if self.file else importlib.import_module(place)
            path = self.file or Path(inspect.getfile(module))  # type: ignore[arg-type]
            sha256 = _hash(text := _text_of(module) if module else path.read_bytes())
            require(self.sha256 in (None, sha256), f"{path} has changed since the model was trained with it.")
            _BY_HASH.setdefault(sha256, Code(module or module_from_text(text, path), text, sha256))
        except InputError:
            raise
        except Exception as error:
            name = error.name if isinstance(error, ModuleNotFoundError) else None
            is_beside = self.file and name and any(self.file.with_name(name + end).exists() for end in ("", ".py"))
            hint = f" To import {name} from beside it, put that folder on PYTHONPATH." if is_beside else ""
            raise InputError(f"{place} cannot be imported ({error!r}).{hint}") from error
        return _BY_HASH[sha256]

    def find(self) -> Any:
        found = getattr(self.load().module, self.symbol, None)
        require(found is not None, f"{split_source(self.source or '')[0]} has no {self.symbol}.")
        return found

    def find_class(self, base: type[Found]) -> type[Found]:
        found = self.find()
        require(isinstance(found, type) and issubclass(found, base), f"{self.source} is no {base.__name__} class.")
        return found

    def imports_sha256(self) -> str | None:
        """Hashes the user's other files that this one imports, directly or not. Returns None if there are none."""
        code = self.load()
        texts = sorted(imported_files(code.text, code.module.__package__).values())
        return _hash(b"\0".join(texts)) if texts else None

    def build(self, base: type[Found], *arguments: object, **defaults: object) -> Found:
        """Instantiates the class with `arguments`, and with `defaults` overridden by the user's `args`."""
        return instantiate(self.find_class(base), arguments, defaults | self.args)


def instantiate(kind: type[Found], arguments: tuple[object, ...], args: dict[str, Any]) -> Found:
    try:
        inspect.signature(kind).bind(*arguments, **args)
    except TypeError as error:
        given = ", ".join([*(type(argument).__name__ for argument in arguments), f"**{args}"])
        raise InputError(f"{kind.__name__}({given}) cannot be built: {error}. See its args.") from error
    return kind(*arguments, **args)


def split_source(source: str) -> tuple[str, str]:
    """Splits a source into its file or module, and the name in it."""
    place, _, name = source.rpartition(":" if ".py:" in source else ".")
    if not (place and name.isidentifier() and name != "py"):
        raise InputError(f"A source must be FILE.py:Name or module.Name, not {source!r}.")
    return place, name


def module_from_text(text: bytes, path: Path | str) -> types.ModuleType:
    """Runs a user's file, once for each version of it."""
    if (sha256 := _hash(text)) not in _BY_HASH:
        _BY_HASH[sha256] = Code(_execute(text, Path(path), f"plugin_{sha256[:12]}"), text, sha256)
    return _BY_HASH[sha256].module


def executed_code(module: str) -> Code | None:
    """Returns the code of a module that was run from a user's file, and that no other process can import by name."""
    found = (code for code in _BY_HASH.values() if code.module.__name__ == module == f"plugin_{code.sha256[:12]}")
    return next(found, None)


def is_foreign(source: object) -> bool:
    """Tells whether importing a source may run a stranger's code. torch's own optimisers and losses need no trust."""
    return bool(source) and not _TORCH_CLASS.fullmatch(str(source))


def entries(pattern: Any) -> list[Any]:
    """Returns a per-layer setting as a list, whether it is one value or a list that repeats over the layers."""
    return list(pattern) if isinstance(pattern, list | tuple) else [pattern]


def _text_of(module: types.ModuleType) -> bytes:
    """Reads an imported module's file, and refuses it if it was edited after the import."""
    require_module_unedited(module)
    return Path(inspect.getfile(module)).read_bytes()


def _hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _execute(text: bytes, path: Path, name: str) -> types.ModuleType:
    # It runs the bytes that were hashed, and not a cached .pyc that may be older.
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(text, path, "exec"), vars(module))
    return module
