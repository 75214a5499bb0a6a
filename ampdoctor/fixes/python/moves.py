"""Moves a statement down, with the statements that depend on it."""

import libcst as cst

from ampdoctor.fixes.draft import Draft
from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.python.sites import Anchor
from ampdoctor.fixes.python.source import Source, dotted_name
from ampdoctor.fixes.python.statements import on_own_line, siblings
from ampdoctor.fixes.text import Splice, Text

_DEFINITIONS = (cst.FunctionDef, cst.ClassDef)


def move(draft: Draft, anchor: Anchor[cst.CSTNode], after: Anchor[cst.CSTNode]) -> None:
    if anchor.path != after.path:
        raise NoSafeEdit(f"{anchor.where} and {after.where} are in different files")
    on_own_line(draft, anchor)
    source, goal = on_own_line(draft, after)
    first, last = _in_common_block(source, anchor.find(draft)[1], goal)
    block = siblings(source, first)
    if block.index(first) > block.index(last):
        return

    moving = [first]
    needs_it = _assigned(source, first)
    for line in block[block.index(first) + 1 : block.index(last) + 1]:
        if shared := _mentioned(source, line) & needs_it:
            if line is last:
                raise NoSafeEdit(f"{after.where} needs `{min(shared)}`, so {anchor.where} cannot move below it")
            needs_it |= _assigned(source, line)
            if not isinstance(line, _DEFINITIONS):
                moving.append(line)

    spans = [(source.comments_start(start), end) for start, end in map(source.line_span, moving)]
    at = source.line_span(last)[1]
    moved = Text.join(*(source.text[start:end] for start, end in spans))
    draft.edit(source.path, [*(Splice(start, end, "") for start, end in spans), Splice(at, at, moved)])


def _in_common_block(source: Source, statement: cst.CSTNode, goal: cst.CSTNode) -> tuple[cst.CSTNode, cst.CSTNode]:
    """What holds each of the two in the innermost block that holds both."""
    paths = [[node, *source.ancestors(node)] for node in (statement, goal)]
    common = next(node for node in paths[0] if node in paths[1])
    below = [path[: path.index(common)] for path in paths]
    crosses_scope = any(isinstance(node, _DEFINITIONS) for path in below for node in path)
    leaves_loop = any(isinstance(node, cst.For | cst.While) for node in below[0][1:])
    if not isinstance(common, cst.IndentedBlock | cst.Module) or crosses_scope or leaves_loop:
        raise NoSafeEdit(f"{source.where(statement)} and {source.where(goal)} are not in one run of statements")
    return below[0][-1], below[1][-1]


def _names_in(source: Source, line: cst.CSTNode) -> list[cst.BaseExpression]:
    start, end = source.span(line)
    return [
        node
        for node in source.expressions
        if dotted_name(node)
        and start <= source.span(node)[0] < end
        and (not isinstance(node, cst.Name) or source.is_variable(node))
    ]


def _mentioned(source: Source, line: cst.CSTNode) -> set[str]:
    return set(map(dotted_name, _names_in(source, line)))


def _assigned(source: Source, line: cst.CSTNode) -> set[str]:
    if isinstance(line, _DEFINITIONS):
        return {line.name.value}
    return {dotted_name(node) for node in _names_in(source, line) if _is_target(source, node)}


def _is_target(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Element | cst.StarredElement | cst.Tuple | cst.List):
        return _is_target(source, parent)
    if isinstance(parent, cst.Subscript):
        return parent.value is node and _is_target(source, parent)
    return isinstance(parent, cst.AsName) or (
        getattr(parent, "target", None) is node and not isinstance(parent, cst.CompFor)
    )
