"""What to run, and what came of running it."""

import sys
from dataclasses import dataclass, field

from ampdoctor.model.plan import Plan
from ampdoctor.model.trace import Trace

DEFAULT_TIMEOUT = 900.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    target: str
    """The script, as the user named it."""
    arguments: tuple[str, ...] = ()
    python: str = sys.executable
    timeout: float = DEFAULT_TIMEOUT
    plan: Plan = field(default_factory=Plan)


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    trace: Trace
    """Of the process that trained, or failed first."""
    exit_code: int | None
    """None if the time ran out. Negative for a signal."""
    output: str
    """The end of what the script printed."""
    seconds: float
