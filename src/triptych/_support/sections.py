"""Checks a config's dataclass however it is built: by the parser, from a stored model, or in a user's script."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from triptych.errors import InputError, listing, require


@dataclass(frozen=True, kw_only=True)
class Section:
    """A dataclass that refuses a value outside a field's `Literal`, and takes a dict for a nested dataclass."""

    def __post_init__(self) -> None:
        section: type = type(self)
        for field in _checked_fields(section):
            value, place = getattr(self, field.name), f"{section.__name__}.{field.name}"
            if _fits(value, field.type):
                continue
            if not is_dataclass(field.type):
                raise InputError(f"{place} cannot be {value!r}: it takes {_described(field.type)}.")
            object.__setattr__(self, field.name, _nested(field, value, place))


@cache
def _checked_fields(section: Any) -> list[Field[Any]]:
    return [field for field in fields(section) if is_dataclass(field.type) or _has_choices(field.type)]


def _has_choices(kind: Any) -> bool:
    origin = get_origin(kind)
    return origin is Literal or (origin in (Union, UnionType, list) and any(map(_has_choices, get_args(kind))))


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in parts
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is list:
        return isinstance(value, list | tuple) and all(_fits(entry, parts[0]) for entry in value)
    return isinstance(value, origin or kind)


def _described(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if origin in (Union, UnionType):
        return " or ".join(map(_described, parts))
    if origin is list:
        return f"a list with each entry {_described(parts[0])}"
    return "None" if kind is NoneType else kind.__name__


def _nested(field: Field[Any], value: Any, place: str) -> Any:
    """Applies a dict to the field's default, as a config file would."""
    kind: Any = field.type
    require(isinstance(value, Mapping), f"{place} cannot be {value!r}: it takes {kind.__name__}(...) or a dict.")
    unknown = value.keys() - {own.name for own in fields(kind)}
    require(not unknown, f"{place} has no setting {listing(sorted(unknown))}.")
    return kind(**value) if field.default_factory is MISSING else replace(field.default_factory(), **value)
