"""Reads YAML, with the plain values of YAML 1.2."""

import re
from pathlib import Path
from typing import Any

import yaml

from triptych.errors import InputError

_DEEPEST_KEY = 6


class _Loader(yaml.SafeLoader):
    """Reads plain values as YAML 1.2 does: `no` is Norwegian, and 12:00:00:00 is not a number in base 60.

    It refuses a key that is given twice, dotted or nested.
    """

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, value in node.value:
            paths = {str(key.value), *_dotted(key, value)}
            if twice := sorted(paths & seen):
                raise yaml.MarkedYAMLError(problem=f"{twice[0]} is given twice", problem_mark=key.start_mark)
            seen |= paths
        return node


_REPLACED = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "timestamp")}
_Loader.yaml_implicit_resolvers = {
    first: [resolver for resolver in resolvers if resolver[0] not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _name, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?|[-+]?\.inf",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(f"^({_pattern})$"), None)


class _LoaderOfNames(_Loader):
    """Keeps a key or a `name` such as 2.50 as it is typed."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for key, value in node.value:
            for text in (key, value) if key.value == "name" else (key,):
                if text.tag.endswith((":int", ":float")):
                    text.tag = "tag:yaml.org,2002:str"
        return node


def _dotted(key: yaml.Node, value: yaml.Node, depth: int = 0) -> list[str]:
    """Lists the dotted keys of the values under `key`. A YAML alias may hold itself, so the depth is bounded."""
    if not isinstance(value, yaml.MappingNode) or key.value == "<<" or depth == _DEEPEST_KEY:
        return [str(key.value)]
    return [f"{key.value}.{rest}" for inner, held in value.value for rest in _dotted(inner, held, depth + 1)]


def read_yaml(path: Path, *, has_names: bool = False) -> Any:
    """Reads a YAML file. With `has_names`, its keys and each `name` are text, even if they look like numbers."""
    try:
        return yaml.load(path.read_bytes(), _LoaderOfNames if has_names else _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not text in UTF-8 ({error.reason}): save it as that.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{place} is not valid YAML: {getattr(error, 'problem', error)}.") from error
