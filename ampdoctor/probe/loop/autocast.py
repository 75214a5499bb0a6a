"""Follows autocast regions. Inside a dispatch mode, torch itself says that autocast is off."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ampdoctor.model.site import Site
from ampdoctor.model.training import Autocast, StaleCast
from ampdoctor.probe import internals, sites
from ampdoctor.probe.patching import wrap
from ampdoctor.probe.values import dtype_name

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


@dataclass
class _PerThread(threading.local):
    stack: list[tuple[Autocast, torch.dtype]] = field(default_factory=list)
    region: Autocast | None = None
    dtype: torch.dtype | None = None


@dataclass(slots=True)
class _Spanned:
    stale: StaleCast
    weights: set[int]
    """Those that had a cached copy at the update."""


class AutocastWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.thread = _PerThread()
        self._cast_weights: set[int] = set()
        self._spanned: _Spanned | None = None

    def attach(self) -> None:
        session = self._session

        @wrap(torch.autocast, "__init__")
        def _(init: Callable[..., None], region: Any, *args: Any, **kwargs: Any) -> None:
            with session.noting_errors():
                init(region, *args, **kwargs)
            with session.shielded():
                _describe(region, asked=bool(args[2] if len(args) > 2 else kwargs.get("enabled", True)))

        @wrap(torch.autocast, "__enter__")
        def _(enter: Callable[..., Any], region: Any) -> Any:
            result = enter(region)
            dtype, enabled = internals.autocast_state(region)
            # Under `watch`, it may have been built before the probe came.
            self._entered(getattr(region, "_ampdoctor", None) or _describe(region, asked=enabled), dtype)
            return result

        @wrap(torch.autocast, "__exit__")
        def _(leave: Callable[..., Any], region: Any, kind: Any = None, error: Any = None, trace: Any = None) -> Any:
            if hasattr(region, "_ampdoctor") and self.thread.stack:
                if isinstance(error, Exception) and not session.models.thread.calls:
                    with session.shielded():
                        session.endings.escaped(error)
                self.thread.stack.pop()
                self._settle()
            return leave(region, kind, error, trace)

        @wrap(torch, "clear_autocast_cache")
        def _(clear: Callable[[], None]) -> None:
            if not session.backward.depth:
                self._cast_weights.clear()
                self._spanned = None
            clear()

    def saw_cast(self, source: torch.Tensor) -> None:
        if source.requires_grad and source.is_leaf:
            self._cast_weights.add(id(source))

    def weights_updated(self, step_site: Site | None, updated: set[int]) -> None:
        """Autocast drops its copies of the weights only when the outermost region closes."""
        if self.thread.stack and (cached := self._cast_weights & updated):
            self._spanned = _Spanned(StaleCast(region=self.thread.stack[0][0], step_site=step_site), cached)
            self._cast_weights -= cached

    def backward_ended(self, reached: set[int]) -> None:
        """A weight that got a gradient without being cast again was read from the cache."""
        if self._spanned and (self._spanned.weights & reached) - self._cast_weights:
            self._session.journal.write_once(self._spanned.stale)

    def _entered(self, region: Autocast, dtype: torch.dtype) -> None:
        session = self._session
        self.thread.stack.append((region, dtype))
        self._settle()
        if region.asked and session.journal.open and not session.backward.depth:
            recording_gradients = torch.is_grad_enabled()
            with session.shielded():
                session.journal.write_once(region)
                session.begin_training()
            if recording_gradients:
                session.replay.forward_begins()

    def _settle(self) -> None:
        """Each device type has a state of its own. The first one that was switched on is taken as the model's."""
        thread = self.thread
        device = next((region.device_type for region, _ in thread.stack if region.enabled), None)
        current = next((entry for entry in reversed(thread.stack) if entry[0].device_type == device), None)
        thread.region, thread.dtype = current if current and current[0].enabled else (None, None)


def _describe(region: Any, *, asked: bool) -> Autocast:
    caller = sites.caller()
    dtype, enabled = internals.autocast_state(region)
    described = region._ampdoctor = Autocast(
        site=caller.site,
        device_type=str(region.device),
        dtype=dtype_name(dtype),
        asked=asked,
        enabled=enabled,
        # Checkpointing and `custom_bwd` re-open the region of the forward pass.
        direct=caller.direct and caller.call in ("", "__init__"),
    )
    return described
