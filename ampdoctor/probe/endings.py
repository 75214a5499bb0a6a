"""Records how the script ended, when the probe did not end it."""

import linecache
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType, TracebackType
from typing import Any

from ampdoctor.model.errors import Frame, RaisedError
from ampdoctor.model.plan import Plan
from ampdoctor.model.process import Complete, Crash
from ampdoctor.model.tensors import FailedOp
from ampdoctor.probe import environment, sites
from ampdoctor.probe.journal import Journal
from ampdoctor.probe.patching import wrap

_LONGEST_MESSAGE = 4000
_MOST_REPEATS = 8


@dataclass(frozen=True, slots=True)
class Step:
    """A frame, as it stood when the error passed through it."""

    frame: FrameType
    instruction: int
    line: int


@dataclass(slots=True)
class _Escaped:
    key: tuple[type, str]
    crash: Crash
    failed_op: FailedOp | None
    repeats: int = 1


class Endings:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan = plan
        self._journal = journal
        self._escaped: _Escaped | None = None
        self.describe_op: Callable[[BaseException], FailedOp | None] = lambda error: None

    def install(self) -> None:
        @wrap(sys, "excepthook")
        def _(show: Callable[..., None], kind: type, error: BaseException, trace: TracebackType | None) -> None:
            show(kind, error, trace)
            self.crashed(error)

        # Unlike `atexit`, this also runs in multiprocessing's children, and before threads are waited for.
        register: Any = vars(threading)["_register_atexit"]
        register(self._exiting)

    def describe_process(self, *, script_is_over: bool = False) -> None:
        self._journal.write(environment.describe_environment(self._plan, script_is_over=script_is_over))
        for source in environment.user_sources(self._plan):
            self._journal.write_once(source)

    def escaped(self, error: BaseException) -> None:
        """An error left a training call. It is described now, so that no tensor is kept in case the script recovers."""
        if not isinstance(error, Exception):
            return
        if self._escaped is None or self._escaped.key != _key(error):
            self._escaped = _Escaped(_key(error), _describe(error), self.describe_op(error))

    def pass_begins(self) -> None:
        """A loop that catches the same error on every batch would otherwise run until the time-out."""
        if self._escaped is not None:
            self._escaped.repeats += 1
            if self._escaped.repeats > _MOST_REPEATS and "memory" not in self._escaped.crash.error.message:
                self._write(replace(self._escaped.crash, caught=True), self._escaped.failed_op)
                self._journal.stop(None)

    def recovered(self) -> None:
        self._escaped = None

    def crashed(self, error: BaseException) -> None:
        if not self._journal.open:
            return
        try:
            # The first error is the cause, even if a `finally` block then raised another.
            escaped = self._escaped
            first = next((link for link in _chain(error) if escaped and _key(link) == escaped.key), None)
            if escaped and first:
                self._write(_describe(first), escaped.failed_op)
            else:
                self._write(_describe(error), self.describe_op(error))
            self._journal.stop(None)
        except Exception as fault:
            self._journal.fault(fault)

    def _exiting(self) -> None:
        # The script may have replaced the exception hook.
        if isinstance(uncaught := getattr(sys, "last_value", None), BaseException):
            self.crashed(uncaught)
        self.script_ended()

    def script_ended(self) -> None:
        if self._journal.open and "torch" in sys.modules:
            try:
                if self._escaped is not None:
                    self._write(replace(self._escaped.crash, caught=True), self._escaped.failed_op)
                self._journal.write_closing_facts()
                if self._escaped is not None:
                    self._journal.write(Complete())
            except Exception as fault:
                self._journal.fault(fault)

    def _write(self, crash: Crash, failed_op: FailedOp | None) -> None:
        self._journal.write(crash)
        if failed_op is not None:
            self._journal.write(failed_op)
        self.describe_process(script_is_over=True)


def steps_of(error: BaseException) -> list[Step]:
    """Outermost first, from the top of the stack even if the error has not got that far. Ours are left out."""
    steps = []
    trace = error.__traceback__
    outer = trace.tb_frame.f_back if trace else None
    while outer is not None:
        steps.append(Step(outer, outer.f_lasti, outer.f_lineno))
        outer = outer.f_back
    steps.reverse()
    while trace is not None:
        steps.append(Step(trace.tb_frame, trace.tb_lasti, trace.tb_lineno))
        trace = trace.tb_next
    shown = []
    for step in steps:
        code = step.frame.f_code
        if sites.owner_of(step.frame) != sites.PROBE and not (
            code.co_name == "__call__" and "_ops" in code.co_filename
        ):
            shown.append(step)
    return shown


def caller_in(steps: list[Step]) -> sites.Caller:
    library = ""
    for step in reversed(steps):
        owner = sites.owner_of(step.frame)
        if owner == sites.USER:
            return sites.Caller(step.frame, sites.site_in(step.frame.f_code, step.instruction, step.line), "", library)
        if not library and owner not in ("torch", sites.PYTHON):
            library = owner
    return sites.Caller(None, None, "", library)


def _describe(error: BaseException) -> Crash:
    steps = steps_of(error)
    caller = caller_in(steps)
    frames = tuple(
        Frame(
            path=sites.absolute(step.frame.f_code.co_filename),
            line=step.line or 0,
            function=step.frame.f_code.co_name,
            code=linecache.getline(step.frame.f_code.co_filename, step.line or 0).strip(),
        )
        for step in steps
    )
    stack = traceback.format_list([(frame.path, frame.line, frame.function, frame.code) for frame in frames])
    return Crash(
        error=RaisedError(type=type(error).__name__, message=_key(error)[1], frames=frames),
        site=caller.site,
        direct=caller.direct,
        traceback="".join(["Traceback (most recent call last):\n", *stack, *traceback.format_exception_only(error)]),
        time=time.time(),
    )


def _key(error: BaseException) -> tuple[type, str]:
    try:
        return type(error), str(error)[:_LONGEST_MESSAGE]
    except Exception:
        return type(error), ""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
