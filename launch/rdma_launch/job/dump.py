"""Writes values as YAML that means the same when it is read again."""

from __future__ import annotations

import re

import yaml

from rdma_launch.util.values import Value


def dump(value: Value) -> str:
    return str(yaml.serialize(_to_node(value), allow_unicode=True, width=120))


def _to_node(value: Value) -> yaml.Node:
    if isinstance(value.content, dict):
        pairs = [(_to_node(Value(key, value.place)), _to_node(item)) for key, item in value.content.items()]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
    if isinstance(value.content, list):
        return yaml.SequenceNode("tag:yaml.org,2002:seq", list(map(_to_node, value.content)), flow_style=False)
    if value.quoted or re.search(r"[\n\r\x85\u2028\u2029]", value.content):
        return yaml.ScalarNode("tag:yaml.org,2002:str", value.content, style='"')
    # With the tag that YAML would infer, it is written bare; text that cannot be is quoted.
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, value.content, (True, False))  # type: ignore[no-untyped-call]
    return yaml.ScalarNode(tag, value.content)
