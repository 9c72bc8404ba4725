"""Pickles objects for a new process, which can import neither the user's script nor their plugin files."""

import io
from functools import cached_property, reduce
from typing import Any

import cloudpickle

from triptych._support.plugins import executed_code, module_from_text


def pickled(thing: object) -> bytes:
    """Returns bytes for `pickle.loads`. A class from a script or a notebook is pickled by value."""
    _Pickler(file := io.BytesIO()).dump(thing)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, cached_property):  # In Python 3.11 it holds a lock, which cannot be pickled.
            return _cached_property, (thing.func, thing.attrname)
        name = getattr(thing, "__qualname__", "") if callable(thing) else ""
        if name and (code := executed_code(thing.__module__)) and _named(code.module, name) is thing:
            return _from_text, (code.text, code.module.__file__, name)
        return super().reducer_override(thing)


def _named(module: object, name: str) -> Any:
    return reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module)


def _from_text(text: bytes, file: str, name: str) -> Any:
    """Rebuilds an object from the source text that the run started with, even if its file has changed since."""
    return _named(module_from_text(text, file), name)


def _cached_property(function: Any, name: str) -> Any:
    rebuilt = cached_property(function)
    rebuilt.attrname = name
    return rebuilt
