"""Fills an intent's template with the script's own code and names."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.python.imports import Imports
from ampdoctor.fixes.python.layout import argument_span, positional_arguments, string_interiors
from ampdoctor.fixes.python.source import Source, dotted_name
from ampdoctor.fixes.text import Splice, Text

_PLACEHOLDER = re.compile(r"\$(call|receiver|arguments|value|target|[0-9]+)\b")
_STAND_IN = "_ampdoctor_"


@dataclass(frozen=True, slots=True)
class Filled:
    text: Text
    imports: list[Splice]


@dataclass(frozen=True, slots=True)
class Context:
    """What a template's placeholders stand for, and where its code goes."""

    source: Source
    at: cst.CSTNode
    call: cst.BaseExpression | None = None
    value: cst.BaseExpression | None = None

    def fill(self, template: str, imports: Sequence[str] = (), indent: str = "") -> Filled:
        """`indent` goes before every line but the first."""
        code = _PLACEHOLDER.sub(rf"{_STAND_IN}\1", textwrap.dedent(template).strip())
        if isinstance(self.call, cst.Call) and not self.call.args:
            code = re.sub(rf"{_STAND_IN}arguments\s*,\s*|(,\s*)?{_STAND_IN}arguments", "", code)
        parsed = Source(Path(), f"the fix's code `{template}`", Text.join(code, "\n"))
        needed = Imports(self.source, self.at)
        for statement in imports:
            needed.require(statement)

        splices = self._indentation(parsed, indent)
        operands: list[Splice] = []
        taken = self._clashing_loop_variables(parsed)
        for name in filter(parsed.is_variable, parsed.nodes(cst.Name)):
            if name.value == "torch" and not parsed.enclosing(name, cst.Import, cst.ImportFrom):
                chain = [name, *(outer for outer in parsed.ancestors(name) if dotted_name(outer))][-1]
                splices.append(Splice(*parsed.span(chain), needed.spell(dotted_name(chain))))
            elif name.value in taken:
                splices.append(Splice(*parsed.span(name), taken[name.value]))
            elif name.value == f"{_STAND_IN}arguments":
                start, end = parsed.span(name)
                splices.append(Splice(start, end, self._arguments(alone=code[start - 1] + code[end : end + 1] == "()")))
            elif name.value.startswith(_STAND_IN):
                operand = Splice(*parsed.span(name), self.source.cut(self._operand(name.value.removeprefix(_STAND_IN))))
                operands.append(parenthesised_if_needed(parsed, operand))
        return Filled(parsed.text.spliced(splices + operands)[:-1], needed.splices())

    def _indentation(self, parsed: Source, indent: str) -> list[Splice]:
        splices = []
        for start in set(parsed.line_starts[1:-1]) - string_interiors(parsed):
            own = parsed.indent_at(start)
            if parsed.code[start + len(own)] != "\n":
                in_files_unit = own.replace(parsed.tree.default_indent, self.source.tree.default_indent)
                splices.append(Splice(start, start + len(own), indent + in_files_unit))
        return splices

    def _clashing_loop_variables(self, parsed: Source) -> dict[str, str]:
        """A new loop must not overwrite a variable of the script."""
        targets = {loop.target for loop in parsed.nodes(cst.For)}
        renamed = {}
        for name in parsed.nodes(cst.Name):
            if targets & {name, *parsed.ancestors(name)}:
                free = name.value
                while free != "_" and self._would_overwrite(free):
                    free += "_"
                renamed[name.value] = free
        return renamed

    def _would_overwrite(self, name: str) -> bool:
        """Another loop's variable is harmless, unless that loop is still running."""
        running = set(self.source.ancestors(self.at))
        for binding in self.source.bindings(name, self.at):
            statement = self.source.statement(binding.node)
            if not isinstance(statement, cst.For) or statement in running:
                return True
        return False

    def _the_call(self) -> cst.Call:
        if not isinstance(self.call, cst.Call):
            raise NoSafeEdit(f"{self.source.where(self.at)} has no single call that the fix could mean")
        return self.call

    def _arguments(self, alone: bool) -> Text:
        source, call = self.source, self._the_call()
        if alone:
            return source.text[source.span(call.whitespace_before_args)[0] : source.span(call)[1] - 1]
        text = source.text[argument_span(source, call.args[0])[0] : argument_span(source, call.args[-1])[1]]
        bare_generator = isinstance(call.args[0].value, cst.GeneratorExp) and not call.args[0].value.lpar
        return Text.join("(", text, ")") if bare_generator else text

    def _operand(self, placeholder: str) -> cst.BaseExpression:
        where = self.source.where(self.at)
        if placeholder == "call":
            return self.call or self._the_call()
        if placeholder == "value":
            if self.value is None:
                raise NoSafeEdit(f"the call at {where} does not spell out the argument that the fix builds on")
            return self.value
        if placeholder == "target":
            return self._target()
        if placeholder == "receiver":
            if not isinstance(callee := self._the_call().func, cst.Attribute):
                raise NoSafeEdit(f"the call at {where} is not written as a method call")
            return callee.value
        if isinstance(self.call, cst.BinaryOperation):
            arguments = [self.call.left, self.call.right]
        else:
            arguments = positional_arguments(self._the_call())
        if int(placeholder) >= len(arguments):
            raise NoSafeEdit(f"the call at {where} does not pass argument {int(placeholder) + 1} by position")
        return arguments[int(placeholder)]

    def _target(self) -> cst.BaseExpression:
        statement = self.source.statement(self.call or self.at)
        if isinstance(statement, cst.Assign):
            return statement.targets[0].target
        if isinstance(statement, cst.AnnAssign | cst.AugAssign):
            return statement.target
        raise NoSafeEdit(f"the statement at {self.source.where(statement)} does not assign its result to a name")


def parenthesised_if_needed(source: Source, splice: Splice) -> Splice:
    """Parentheses are needed exactly where leaving them out changes the syntax tree."""
    wrapped = splice._replace(new=Text.join("(", splice.new, ")"))
    return splice if source.means_the_same(source.text.spliced([splice]), source.text.spliced([wrapped])) else wrapped
