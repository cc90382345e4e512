"""The YAML dialect of configs: keys are unique strings, and an empty value selects the default."""

from typing import Any

import yaml
from jsonargparse import get_loader

from torch_hbmap.core.errors import InputError
from torch_hbmap.operators.algebra import Diagonal

#: The keys of these mappings are the user's names, so an empty entry still defines one.
_NAMED_SECTION_KEYS = ("problems", "methods")
#: Class paths in configs saved by version 0.1.0, for classes that have since moved.
_MOVED_CLASSES = {"torch_hbmap.operators.custom.Diagonal": Diagonal}
_TAG_PREFIX = "tag:yaml.org,2002:"
_load_standard_yaml = get_loader("yaml")  # reads 1e-3 as a number, and limits aliases


def load_yaml(text: str) -> Any:
    """Load a config or a command-line value."""
    root = yaml.compose(text, yaml.CSafeLoader)
    if isinstance(root, yaml.CollectionNode):
        _normalize_node(root, set())
        text = yaml.serialize(root, allow_unicode=True)
    return _load_standard_yaml(text)


def _normalize_node(node: yaml.Node, visited: set[int], keep_empty: bool = False) -> None:
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _normalize_node(child, visited)
    elif isinstance(node, yaml.MappingNode):
        line_by_key: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"The key in line {line} must be a name, not a collection.")
            if key.tag == f"{_TAG_PREFIX}merge":
                continue
            if key.value in line_by_key:
                raise InputError(
                    f"Duplicate key {key.value!r} in lines {line_by_key[key.value]} and {line}."
                )
            line_by_key[key.value] = line
            key.tag, key.style = f"{_TAG_PREFIX}str", '"'  # so that 25, 0.10 and off stay text
            if key.value == "class_path" and (moved := _MOVED_CLASSES.get(str(value.value))):
                value.value = f"{moved.__module__}.{moved.__name__}"
            _normalize_node(value, visited, key.value in _NAMED_SECTION_KEYS)
        node.value = [
            (key, yaml.MappingNode(f"{_TAG_PREFIX}map", []) if _is_empty(value) else value)
            for key, value in node.value
            if keep_empty or not _is_empty(value)
        ]


def _is_empty(node: yaml.Node) -> bool:
    return bool(node.tag == f"{_TAG_PREFIX}null" and node.value == "")
