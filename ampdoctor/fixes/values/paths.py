"""Works out which file an expression names, without running it."""

import os
from collections.abc import Callable

import libcst as cst

from ampdoctor.fixes.python.imports import qualified_name
from ampdoctor.fixes.python.layout import positional_arguments
from ampdoctor.fixes.python.source import last_name
from ampdoctor.fixes.values.keys import subscript_index
from ampdoctor.fixes.values.options import Parser
from ampdoctor.fixes.values.records import Code, Option, Traced
from ampdoctor.fixes.values.wanted import literal_of

_SAME_FILE = {"open", "read", "read_text", "str", "abspath", "realpath", "resolve", "absolute", "expanduser"}
_MAX_DEPTH = 20


class _Unknown(Exception):
    pass


def path_text(code: Code, follow: Callable[[Traced], Traced], parser: Parser) -> str | None:
    """The path that the expression holds, or of the file that it opens or reads."""

    def evaluate(start: Traced, depth: int) -> str:
        value = follow(start)
        if isinstance(value, Option):
            passed = parser.passed(value.dest)
            if isinstance(passed, str):
                return passed
            if default := parser.default(value.dest):
                return evaluate(default, depth + 1)
        if not isinstance(value, Code) or depth > _MAX_DEPTH:
            raise _Unknown
        source, node = value.source, value.node

        def of(inner: cst.BaseExpression) -> str:
            return evaluate(Code(source, inner), depth + 1)

        if isinstance(text := literal_of(node), str):
            return text
        if last_name(node) == "__file__":
            return str(source.path)
        if isinstance(node, cst.Attribute) and node.attr.value == "parent":
            return os.path.dirname(of(node.value))
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Divide):
            return os.path.join(of(node.left), of(node.right))
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Add):
            return of(node.left) + of(node.right)
        if isinstance(node, cst.FormattedString):
            return "".join(
                of(part.expression) if isinstance(part, cst.FormattedStringExpression) else getattr(part, "value", "")
                for part in node.parts
            )
        if isinstance(node, cst.Subscript) and qualified_name(source, node.value) == "sys.argv":
            index = literal_of(subscript_index(node) or node)
            if isinstance(index, int) and 0 < abs(index) <= len(parser.arguments):
                return parser.arguments[index - 1 if index > 0 else index]
        if isinstance(node, cst.Call):
            return _call(node, qualified_name(source, node.func), of)
        raise _Unknown

    try:
        return evaluate(code, 0)
    except _Unknown:
        return None


def _call(call: cst.Call, callee: str, of: Callable[[cst.BaseExpression], str]) -> str:
    name, arguments = last_name(call.func), positional_arguments(call)
    is_function = isinstance(call.func, cst.Name) or callee.startswith(("os.path.", "pathlib.", "io."))
    if isinstance(call.func, cst.Attribute) and not is_function:
        arguments = [call.func.value, *arguments]
    if not arguments:
        raise _Unknown
    if name in _SAME_FILE:
        return os.path.expanduser(of(arguments[0])) if name == "expanduser" else of(arguments[0])
    if name in {"Path", "joinpath"} or callee == "os.path.join":
        return os.path.join(*map(of, arguments))
    if name in {"dirname", "with_name"}:
        return os.path.join(os.path.dirname(of(arguments[0])), *map(of, arguments[1:]))
    raise _Unknown
