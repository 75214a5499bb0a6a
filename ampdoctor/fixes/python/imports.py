"""Spells a name as the file's imports allow, and adds the imports that are missing."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.python.source import Source, dotted_name
from ampdoctor.fixes.text import Splice


@dataclass(frozen=True, slots=True)
class Imported:
    name: str
    target: str
    """With leading dots if the import is relative."""
    clause: str


def imported_by(node: cst.CSTNode) -> Iterator[Imported]:
    if not isinstance(node, cst.Import | cst.ImportFrom) or isinstance(node.names, cst.ImportStar):
        return
    for alias in node.names:
        name, renamed = alias.evaluated_name, alias.evaluated_alias
        clause = f"{name} as {renamed}" if renamed else name
        if isinstance(node, cst.ImportFrom):
            module = "." * len(node.relative) + (f"{dotted_name(node.module)}." if node.module else "")
            yield Imported(renamed or name, module + name, clause)
        else:
            root = name.split(".")[0]
            yield Imported(renamed or root, name if renamed else root, clause)


def import_target(source: Source, name: str, at: cst.CSTNode) -> str | None:
    """What the name stands for, if nothing but imports of that one thing bind it."""
    targets = {
        next((imported.target for imported in imported_by(binding.node) if imported.name == name), None)
        for binding in source.bindings(name, at)
    }
    return targets.pop() if len(targets) == 1 else None


def qualified_name(source: Source, node: cst.CSTNode) -> str:
    root, dot, rest = dotted_name(node).partition(".")
    return root and (import_target(source, root, node) or root) + dot + rest


class Imports:
    """The imports for new code at one node."""

    def __init__(self, source: Source, at: cst.CSTNode) -> None:
        self._source, self._at = source, at
        self._ancestors = list(source.ancestors(at))
        self._missing: dict[str, None] = {}
        self._names: list[str] = []
        self._available = {
            imported.name: imported.target
            for node in source.nodes(cst.Import, cst.ImportFrom)
            if self._has_run(node)
            for imported in imported_by(node)
            if self._is_unshadowed(imported, node)
        }

    def _is_unshadowed(self, imported: Imported, node: cst.CSTNode) -> bool:
        bound_by = [binding.node for binding in self._source.bindings(imported.name, self._at)]
        # An optional dependency is set to None where its import fails.
        others = [other for other in bound_by if not self._source.enclosing(other, cst.ExceptHandler)]
        return node in bound_by and all(isinstance(other, cst.Import | cst.ImportFrom) for other in others)

    def _has_run(self, node: cst.CSTNode) -> bool:
        source = self._source
        blocks = (cst.If, cst.Else, cst.For, cst.While, cst.FunctionDef, cst.ClassDef, cst.ExceptHandler, cst.MatchCase)
        block = source.enclosing(node, *blocks)
        if block is not None and getattr(block, "body", None) not in self._ancestors:
            return False
        deferred = source.enclosing(self._at, cst.FunctionDef) is not source.enclosing(node, cst.FunctionDef)
        return deferred or source.span(node)[0] < source.span(self._at)[0]

    def spell(self, dotted: str) -> str:
        known = [(target, name) for name, target in self._available.items() if f"{dotted}.".startswith(f"{target}.")]
        if not known:
            self.require(f"import {dotted.split('.')[0]}")
            return dotted
        target, name = max(known, key=lambda pair: len(pair[0]))
        return name + dotted.removeprefix(target)

    def require(self, statement: str) -> None:
        node = cst.ensure_type(cst.parse_statement(statement), cst.SimpleStatementLine).body[0]
        missing = [imported for imported in imported_by(node) if not self._has(imported)]
        if missing:
            head = f"from {dotted_name(node.module)} " if isinstance(node, cst.ImportFrom) else ""
            self._missing[f"{head}import {', '.join(imported.clause for imported in missing)}"] = None
            self._names += [imported.name for imported in missing]

    def _has(self, wanted: Imported) -> bool:
        def same(target: str) -> bool:  # A package exports one thing under several paths.
            return target.split(".")[0] == wanted.target.split(".")[0]

        if same(self._available.get(wanted.name, "")):
            return True
        for binding in self._source.bindings(wanted.name, self._at):
            if not any(found.name == wanted.name and same(found.target) for found in imported_by(binding.node)):
                where = self._source.where(binding.node)
                raise NoSafeEdit(
                    f"the fix needs to import `{wanted.name}`, but {where} uses that name for another thing"
                )
        return False

    def splices(self) -> list[Splice]:
        if not self._missing:
            return []
        offset, indent, gap = self._place()
        return [Splice(offset, offset, "".join(f"{indent}{line}\n" for line in self._missing) + gap)]

    def _place(self) -> tuple[int, str, str]:
        """Below the nearest earlier import, since a script may have to set up its environment before importing."""
        source = self._source
        start = source.span(self._at)[0]
        floor = source.cell_start(start)
        # A later import in the same function makes the name local, and an import outside would not be seen.
        owners = {
            source.enclosing(binding.node, cst.FunctionDef)
            for name in self._names
            for binding in source.bindings(name, self._at)
        }
        for block in self._ancestors:
            if not isinstance(block, cst.IndentedBlock | cst.Module):
                continue
            lines = [line for line in block.body if floor <= source.span(line)[0] <= start]
            if imports := [line for line in lines if _is_import(line) and source.span(line)[1] < start]:
                return source.line_span(imports[-1])[1], source.indent_at(source.span(imports[-1])[0]), ""
            if lines and (block is source.tree or source.parent(block) in owners):
                first = next((line for line in lines if not self._must_stay_first(line)), lines[-1])
                offset = source.line_span(first)[0]
                return source.comments_start(offset), source.indent_at(offset), "\n"
        raise NoSafeEdit(f"there is no place for an import before {source.where(start)}")

    def _must_stay_first(self, line: cst.CSTNode) -> bool:
        """A docstring, or a notebook's magic, which may be the one that installs the package."""
        first = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
        return isinstance(first, cst.Expr) and isinstance(first.value, cst.BaseString | cst.Integer)


def _is_import(line: cst.CSTNode) -> bool:
    return isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], cst.Import | cst.ImportFrom)
