"""Describes the call that raised: where it stood, its operands, and where their dtypes came from."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ampdoctor.model.tensors import FailedOp, Operand
from ampdoctor.probe import internals, sites
from ampdoctor.probe.endings import Step, caller_in, steps_of
from ampdoctor.probe.ops.kinds import OpKind, tensors_in
from ampdoctor.probe.ops.tags import origin_of
from ampdoctor.probe.values import dtype_name

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_MOST_OPERANDS = 8


class Failures:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._latest: tuple[str, FailedOp] | None = None

    def op_failed(self, error: Exception, kind: OpKind, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        named = [*zip(kind.arguments, args, strict=False), *kwargs.items()]
        phase, (place, site, autocast) = self._session.recorder.locate()
        node = internals.running_node() if phase == "backward" else None
        function = internals.custom_function_of(node)
        caller = sites.caller()
        failed = replace(
            self._surroundings(kind.name, caller),
            phase=phase,
            module=self._session.models.name(place),
            forward_site=site if phase == "backward" else None,
            forward_autocast=dtype_name(autocast) if autocast and phase == "backward" else None,
            node=node.name() if node is not None else "",
            custom_forward=sites.definition_of(function.forward) if function else None,
            custom_backward=sites.definition_of(function.backward) if function else None,
            operands=self._operands([(name, tensor) for name, value in named for tensor in tensors_in([value])]),
            scalars=tuple(float(value) for _, value in named if type(value) in (int, float)),
        )
        self._latest = (str(error), failed)
        if caller.direct and not self._session.models.thread.calls and not self._session.backward.depth:
            self._session.endings.escaped(error)

    def passing(self, error: BaseException) -> None:
        """Many errors are raised before the dispatcher. Their operands are then read from the innermost frame."""
        if self._latest is not None and str(error).startswith(self._latest[0]):
            return
        steps = steps_of(error)
        if not steps:
            return
        expression = _failing_expression(steps[-1])
        names = _references(expression) if expression else []
        scope = dict(sites.variables(steps[-1].frame))
        found = [(name, _look_up(name, scope)) for name in dict.fromkeys(names)]
        callee = expression.func if isinstance(expression, ast.Call) else None
        failed = self._surroundings(getattr(callee, "attr", getattr(callee, "id", "")), caller_in(steps))
        operands = self._operands([(name, value) for name, value in found if isinstance(value, torch.Tensor)])
        self._latest = (str(error), replace(failed, operands=operands))

    def describe(self, error: BaseException) -> FailedOp | None:
        with internals.unobserved():
            self.passing(error)
            if not self._session.tally.forwards:
                self._adopt_models(error)
        return self._latest[1] if self._latest and str(error).startswith(self._latest[0]) else None

    def _adopt_models(self, error: BaseException) -> None:
        """A model that has not run yet is only known from the script's variables."""
        frame = caller_in(steps_of(error)).frame
        for name, value in sites.variables(frame) if frame else ():
            if issubclass(type(value), torch.nn.Module) and isinstance(value, torch.nn.Module):
                self._session.models.adopt(value, name)

    def _surroundings(self, name: str, caller: sites.Caller) -> FailedOp:
        session = self._session
        calls = session.models.thread.calls
        autocast = session.autocast.thread.dtype
        return FailedOp(
            name=name,
            phase="backward" if session.backward.depth and not calls else "forward",
            module=session.models.name(calls[-1].place if calls else None),
            site=caller.site,
            direct=caller.direct,
            entry_site=calls[0].site if calls else None,
            autocast=dtype_name(autocast) if autocast else None,
        )

    def _operands(self, tensors: list[tuple[str, torch.Tensor]]) -> tuple[Operand, ...]:
        operands = []
        for name, tensor in tensors[:_MOST_OPERANDS]:
            parameter = self._session.models.parameter_name(tensor)
            operands.append(
                Operand(
                    name=parameter or name,
                    dtype=dtype_name(tensor.dtype),
                    shape=() if tensor.is_nested else tuple(map(int, tensor.shape)),
                    origin=origin_of(tensor),
                    is_parameter=bool(parameter),
                )
            )
        return tuple(operands)


def _failing_expression(step: Step) -> ast.AST | None:
    code = step.frame.f_code
    site = sites.site_in(code, step.instruction, step.line)
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))))
    except (SyntaxError, ValueError):
        return None
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if site.span and (exact := [call for call in calls if (call.end_lineno, call.end_col_offset) == site.span[2:]]):
        return exact[0]
    statements = [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    return next((node for node in statements if node.lineno <= site.line <= (node.end_lineno or 0)), None)


def _references(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        yield f"self.{node.attr}"
    elif isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        yield from _references(node.value)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _references(child)


def _look_up(name: str, scope: dict[str, object]) -> object:
    if name in scope:
        return scope[name]
    state = getattr(scope.get("self"), "__dict__", {})
    return {**state.get("_parameters", {}), **state.get("_buffers", {})}.get(name.removeprefix("self."))
