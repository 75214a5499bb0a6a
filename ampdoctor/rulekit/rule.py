"""A rule: one cause, its manual page, and how to see it in a run or in a paste."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ampdoctor.model.finding import Finding, Severity

if TYPE_CHECKING:
    from ampdoctor.model.trace import Trace

TraceCheck = Callable[["Trace"], Iterable[Finding]]


class MissingFacts(Exception):
    """Raised by a rule that cannot tell. The message is the reason that the report gives."""


@dataclass(kw_only=True, slots=True)
class Rule:
    name: str
    severity: Severity
    page: str | None
    """The manual page in Markdown, which is the docstring of the rule's file. Its first line is the summary."""
    hides: tuple[str, ...] = ()
    """Rules whose findings are only symptoms of this one."""
    avoid: tuple[str, ...] = ()
    """Popular advice that makes it worse, and why."""
    family: str = ""
    trace_checks: list[TraceCheck] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return (self.page or "").strip().partition("\n")[0]

    def in_trace(self, check: TraceCheck) -> TraceCheck:
        self.trace_checks.append(check)
        return check
