"""Follows module calls and activation checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ampdoctor.model.training import Milestone
from ampdoctor.probe import sites
from ampdoctor.probe.imports import when_imported
from ampdoctor.probe.models import Place, RunningCall
from ampdoctor.probe.patching import on_undo, replace, wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_IGNORED_LABEL = -100


class ForwardWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._cut_off_depth = 0
        self._entries: set[tuple[int, Place]] = set()

    def attach(self) -> None:
        self._follow_modules()
        when_imported("torch.utils.checkpoint", self._follow_checkpoints)
        self._follow_freezing()
        self._keep_eager()

    def _follow_modules(self) -> None:
        """Wrapping the call, unlike a global hook, sees keyword arguments and errors."""
        session = self._session
        models = session.models
        call: Callable[..., Any] = nn.Module._call_impl

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not session.journal.open:
                return call(module, *args, **kwargs)
            calls = models.thread.calls
            frame = sys._getframe()
            try:
                place = models.place_of(module)
                place.cut_off |= self._cut_off_depth > 0
                if calls:
                    site = sites.user_site(frame, calls[-1].frame, calls[-1].site)
                else:
                    site = sites.user_site(frame)
                    self._model_called(place, module, kwargs)
            except Exception as error:
                session.journal.fault(error)
                return call(module, *args, **kwargs)
            calls.append(RunningCall(place, frame, site))
            # The frame would otherwise refer to itself, and keep the arguments until a garbage collection.
            del frame
            try:
                return call(module, *args, **kwargs)
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                with session.shielded():
                    session.failures.passing(error)
                    if len(calls) == 1 and not session.backward.depth:
                        session.endings.escaped(error)
                raise
            finally:
                calls.pop()

        replace(nn.Module, "_call_impl", call_module)

    def _model_called(self, place: Place, module: nn.Module, kwargs: dict[str, Any]) -> None:
        session = self._session
        if session.backward.depth or not place.root.has_parameters:
            return
        session.begin_training()
        session.replay.forward_begins()
        session.tally.forward_begins()
        if torch.is_grad_enabled():
            with session.shielded():
                session.tally.check_unused_loss()
        caller = sites.caller()
        if (id(caller.site), place) not in self._entries:
            self._entries.add((id(caller.site), place))
            name = sites.name_of(module, caller.frame)
            milestone = Milestone(
                kind="model-called", site=caller.site, module=place.path, model_name=name, direct=caller.direct
            )
            session.journal.write_once(milestone)
        labels = kwargs.get("labels")
        if isinstance(labels, torch.Tensor) and labels.dtype is torch.int64 and torch.is_grad_enabled():
            with session.shielded():
                session.meanings.see_labels(labels, _IGNORED_LABEL, caller.site)

    def _follow_checkpoints(self, checkpoint: ModuleType) -> None:
        session = self._session

        @wrap(checkpoint.CheckpointFunction, "apply")
        def _(apply: Callable[..., Any], function: type, *args: Any, **kwargs: Any) -> Any:
            connected = any(isinstance(value, torch.Tensor) and value.requires_grad for value in args)
            if connected or not torch.is_grad_enabled():
                return apply(function, *args, **kwargs)
            with session.shielded():
                caller = sites.caller()
                session.journal.write_once(
                    Milestone(kind="checkpoint-without-grad", site=caller.site, direct=caller.direct)
                )
            self._cut_off_depth += 1
            try:
                return apply(function, *args, **kwargs)
            finally:
                self._cut_off_depth -= 1

    def _follow_freezing(self) -> None:
        @wrap(nn.Module, "requires_grad_")
        def _(set_flag: Callable[..., Any], module: nn.Module, requires_grad: bool = True) -> Any:
            if not requires_grad and (caller := sites.caller()).direct:
                self._session.journal.write_once(Milestone(kind="frozen", site=caller.site, direct=True))
            return set_flag(module, requires_grad)

    def _keep_eager(self) -> None:
        """Compiled code hides its ops, and `fullgraph=True` refuses to run under a dispatch mode."""

        @wrap(torch, "compile")
        def _(compile_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # Some libraries compile helpers as they are imported, whether or not those ever run.
            if not _is_importing_a_library():
                self._session.journal.changed("torch.compile ran eagerly")
            return compile_(*args, **kwargs)

        def force_eager(dynamo: ModuleType) -> None:
            if hasattr(torch.compiler, "set_stance"):
                stance = torch.compiler.set_stance("force_eager")
                on_undo(lambda: stance.__exit__(None, None, None))
            else:
                dynamo.config.disable = True
                on_undo(lambda: setattr(dynamo.config, "disable", False))

        when_imported("torch._dynamo", force_eager)


def _is_importing_a_library() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and sites.owner_of(frame) != sites.USER:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
