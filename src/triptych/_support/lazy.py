"""Lets a package import its public names on first use."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, **modules: str) -> Callable[[str], Any]:
    """Gives a package's `__getattr__`. Each keyword is a name, and its value the module that holds it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return find
