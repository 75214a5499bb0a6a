"""The probe in a process that is already running, and that goes on without it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ampdoctor.model.events import Event
from ampdoctor.model.plan import Plan
from ampdoctor.model.process import Stopped
from ampdoctor.model.trace import Trace
from ampdoctor.probe import sites
from ampdoctor.probe.endings import Endings
from ampdoctor.probe.imports import forget_imports
from ampdoctor.probe.journal import Journal
from ampdoctor.probe.messages import record_warnings
from ampdoctor.probe.patching import replace, undo_patches, wrap
from ampdoctor.probe.session import Session


class Visit:
    current: ClassVar[Visit | None] = None

    def __init__(self, plan: Plan, on_leaving: Callable[[Trace], None]) -> None:
        """`on_leaving` is called if the probe has seen enough before `leave` is."""
        self._on_leaving = on_leaving
        self._thread = threading.current_thread()
        self._events: list[Event] = []
        self._journal = Journal(self._events.append, self._leave_at_next_pass)
        self._session = Session(plan, self._journal, Endings(plan, self._journal))
        Visit.current = self
        sites.claim_for_user(plan.script)
        try:
            record_warnings(self._journal)
            self._session.attach()
            _redirect_imported_names()
        except Exception as error:
            self._journal.fault(error)

    def leave(self, error: BaseException | None = None) -> Trace:
        try:
            if isinstance(error, Exception):
                self._session.endings.crashed(error)
            elif error is None:
                self._session.endings.script_ended()
        finally:
            self._journal.open = False
            undo_patches()
            forget_imports()
            Visit.current = None
        return Trace.from_events(self._events)

    def _leave_at_next_pass(self, stopped: Stopped | None) -> None:
        """The probe stops inside torch's loop over its hooks, where they cannot be removed."""
        session = self._session

        @wrap(torch.nn.Module, "_call_impl")
        def _(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            is_busy = session.models.thread.calls or session.backward.depth or session.recorder.is_covered()
            if Visit.current is self and threading.current_thread() is self._thread and not is_busy:
                self._on_leaving(self.leave())
            return call(*args, **kwargs)


def _redirect_imported_names() -> None:
    """`from torch.nn.utils import clip_grad_norm_` may have run before the function was wrapped."""
    wrappers = (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_)
    for name, module in list(sys.modules.items()):
        if sites.is_users_module(module, name) or name == "__main__":
            for wrapper in wrappers:
                if vars(module).get(wrapper.__name__) is getattr(wrapper, "__wrapped__", wrapper):
                    replace(module, wrapper.__name__, wrapper)
