"""The places where code reads or writes a key, be it `config["key"]`, `config.key` or `config.get("key")`."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ampdoctor.fixes.python.layout import keyword_argument, positional_arguments
from ampdoctor.fixes.python.source import Source, last_name
from ampdoctor.fixes.values.names import assigned_value
from ampdoctor.fixes.values.wanted import literal_of


def subscript_index(node: cst.Subscript) -> cst.BaseExpression | None:
    index = node.slice[0].slice
    return index.value if len(node.slice) == 1 and isinstance(index, cst.Index) else None


def key_access(node: cst.CSTNode) -> tuple[cst.BaseExpression, str] | None:
    """The container and the key."""
    if isinstance(node, cst.Attribute):
        return node.value, node.attr.value
    index = None
    if isinstance(node, cst.Subscript):
        container, index = node.value, subscript_index(node)
    elif isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and node.func.attr.value == "get":
        container, index = node.func.value, next(iter(positional_arguments(node)), None)
    key = literal_of(index) if isinstance(index, cst.SimpleString) else None
    return (container, key) if isinstance(key, str) else None


def handle(node: cst.CSTNode) -> str:
    """The last name or key by which code refers to a container."""
    access = key_access(node)
    return access[1] if access else last_name(node)


def is_store(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    return getattr(parent, "target", None) is node


def accesses(source: Source, key: str, handles: set[str]) -> list[cst.BaseExpression]:
    found = ((node, key_access(node)) for node in source.expressions)
    return [node for node, access in found if access and access[1] == key and handle(access[0]) in handles]


@dataclass(frozen=True, slots=True)
class Write:
    node: cst.CSTNode
    container: cst.BaseExpression
    value: cst.BaseExpression | None
    """None where the code may change the key in a way that cannot be followed."""


def writes(source: Source, container: str, key: str) -> Iterator[Write]:
    for node in source.expressions:
        if isinstance(node, cst.Call):
            yield from _writes_by_call(node, container, key)
        elif not is_store(source, node):
            continue
        elif isinstance(source.parent(node), cst.AugAssign) and handle(node) == container:
            yield Write(node, node, None)
        elif isinstance(node, cst.Attribute | cst.Subscript) and handle(node.value) == container:
            access = key_access(node)
            if access is None or access[1] == key:
                yield Write(node, node.value, assigned_value(source, node) if access else None)


def _writes_by_call(call: cst.Call, container: str, key: str) -> Iterator[Write]:
    method, arguments = last_name(call.func), positional_arguments(call)
    if method == "setattr" and arguments and handle(arguments[0]) == container:
        yield Write(call, arguments[0], None)
    if not isinstance(call.func, cst.Attribute) or handle(call.func.value) != container:
        return
    receiver = call.func.value
    if method in {"pop", "setdefault"} and arguments:
        if not isinstance(arguments[0], cst.SimpleString) or literal_of(arguments[0]) == key:
            yield Write(call, receiver, None)
    elif method == "update":
        if keyword := keyword_argument(call, key):
            yield Write(call, receiver, keyword.value)
            return
        for mapping in (arg.value for arg in call.args if arg.keyword is None):
            for entry in mapping.elements if isinstance(mapping, cst.Dict) else [None]:
                if not isinstance(entry, cst.DictElement) or not isinstance(entry.key, cst.SimpleString):
                    yield Write(call, receiver, None)
                elif literal_of(entry.key) == key:
                    yield Write(call, receiver, entry.value)
