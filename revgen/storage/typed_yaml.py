"""A parser for hand-written YAML, without the surprises of YAML 1.1.

PyYAML follows that version, in which 016 is the octal 14, 1:30 is 90, and 1e-3 is a string.
"""

import re
from collections.abc import Collection
from typing import Any

import yaml

TAG = "tag:yaml.org,2002:"
WHOLE = r"[-+]?[0-9]+(_[0-9]+)*"
DECIMAL = rf"({WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?"


def parse(content: bytes, text_keys: Collection[str]) -> Any:
    """The document as plain values. Numbers are decimal, and times and dates stay text.

    The values of `text_keys`, which are written as `key` or `group.key`, also stay text. A key that
    is set twice is an error.
    """
    loader = yaml.SafeLoader(content)
    if (root := loader.get_single_node()) is None:
        return None
    _retag(root, "", text_keys)
    return loader.construct_document(root)


def _retag(node: yaml.Node, key: str, text_keys: Collection[str]) -> None:
    if isinstance(node, yaml.MappingNode):
        seen = []
        for name, value in node.value:
            if name.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{name.value} is set twice", name.start_mark
                )
            seen.append(name.value)
            _retag(value, f"{key}.{name.value}".lstrip("."), text_keys)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(item, key, text_keys)
    elif isinstance(node, yaml.ScalarNode) and node.style is None and node.tag != TAG + "null":
        if key in text_keys or ":" in node.value or node.tag == TAG + "timestamp":
            node.tag = TAG + "str"
        elif re.fullmatch(WHOLE, node.value):
            node.tag, node.value = TAG + "int", str(int(node.value))
        elif re.fullmatch(DECIMAL, node.value):
            node.tag = TAG + "float"
