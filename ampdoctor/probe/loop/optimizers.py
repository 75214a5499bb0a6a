"""Follows optimizers, and tells a real update from a step that changes nothing."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ampdoctor.model.site import Site
from ampdoctor.model.training import Call, Optimizer
from ampdoctor.probe import sites
from ampdoctor.probe.patching import on_undo, wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_ADAPTIVE_SETTINGS = ("betas", "alpha", "lr_decay", "clip_threshold", "beta2_decay")
_STOCK_LIBRARIES = ("torch", "bitsandbytes", "transformers")


@dataclass(slots=True, eq=False)
class Tracked:
    optimizer: weakref.ref[torch.optim.Optimizer]
    record: Optimizer
    first_rates: list[float | None]
    attempts: int = 0
    updates: int = 0
    driven: list[torch.Tensor] = field(default_factory=list)
    """The model's trainable tensors, where an engine updates them from copies that this optimizer holds."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer(), "param_groups", [])

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for group in self.groups for tensor in group["params"]]

    @property
    def rate_is_zero(self) -> bool:
        return all(_number(group.get("lr")) == 0 for group in self.groups if group["params"] or self.driven)

    def peak_rate(self, position: int) -> float | None:
        """Schedulers keep the peak in the group. A hand-written warm-up usually leaves it in the constructor."""
        group = self.groups[position]
        rates = [_number(group.get(key)) for key in ("lr", "initial_lr", "max_lr")] + self.first_rates[position:][:1]
        return max((rate for rate in rates if rate is not None), default=None)


class OptimizerWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.tracked: list[Tracked] = []
        self.stepping: list[torch.optim.Optimizer] = []
        self.step_site: Site | None = None
        self.engine_depth = 0
        self._had_gradients = False
        self._described: dict[int, Optimizer] = {}

    def attach(self) -> None:
        session = self._session

        @wrap(torch.optim.Optimizer, "__init__")
        def _(init: Callable[..., None], optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            with session.shielded():
                self.track(optimizer)
                session.begin_training()

        on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        on_undo(torch.nn.modules.module.register_module_parameter_registration_hook(self._parameter_added).remove)

    def track(self, optimizer: torch.optim.Optimizer) -> Tracked:
        """Wrappers, such as accelerate's and Lightning's, share their optimizer's groups."""
        groups = optimizer.param_groups
        known = next((each for each in self.tracked if each.optimizer() is optimizer or each.groups is groups), None)
        if known is None:
            caller = sites.caller()
            first = groups[0] if groups else {}
            record = Optimizer(
                index=len(self.tracked),
                kind=type(optimizer).__name__,
                site=caller.site,
                direct=caller.site is not None
                and caller.call in ("", "__init__")
                and caller.library in ("", _library_of(optimizer)),
                stock=_library_of(optimizer) in _STOCK_LIBRARIES,
                adaptive=any(setting in first for setting in _ADAPTIVE_SETTINGS),
                eps=_number(first.get("eps")),
            )
            known = Tracked(weakref.ref(optimizer), record, [_number(group.get("lr")) for group in groups])
            self.tracked.append(known)
        return known

    @contextlib.contextmanager
    def engine_at_work(self) -> Iterator[None]:
        """An engine's own ops are not the model's, and it steps its inner optimizer once for each piece."""
        self.engine_depth += 1
        try:
            yield
        finally:
            self.engine_depth -= 1

    def index_of(self, optimizer: torch.optim.Optimizer) -> int:
        return self._named(optimizer).record.index

    def holder_of(self, tensors: list[torch.Tensor]) -> int | None:
        wanted = set(map(id, tensors))
        return next((each.record.index for each in self.in_use() if not wanted.isdisjoint(map(id, each.tensors))), None)

    def in_use(self) -> Iterator[Tracked]:
        """Those that have been stepped, and those with trainable tensors that no stepped one holds."""
        covered = {id(tensor) for each in self.tracked if each.attempts for tensor in each.tensors + each.driven}
        for each in self.tracked:
            waiting = any(tensor.requires_grad and id(tensor) not in covered for tensor in each.tensors)
            if waiting or (each.attempts and each.optimizer() is not None):
                yield each

    def skipped(self, optimizer: torch.optim.Optimizer, scale: float | None) -> None:
        self._session.tally.attempted(self._named(optimizer), "skipped", scale)

    def describe_all(self) -> None:
        for each in self.tracked:
            if each.optimizer() is not None:
                rates = [rate for position in range(len(each.groups)) if (rate := each.peak_rate(position))]
                each.record = replace(each.record, peak_lr=max(rates, default=None))
            each.record = replace(each.record, updates=each.updates)
            if self._described.get(each.record.index) != each.record:
                self._described[each.record.index] = each.record
                self._session.journal.write(each.record)

    def _named(self, optimizer: torch.optim.Optimizer) -> Tracked:
        tracked = self.track(optimizer)
        if not tracked.record.name and not tracked.attempts:
            tracked.record = replace(tracked.record, name=sites.name_of(optimizer, sites.caller().frame))
        return tracked

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        session = self._session
        if not session.journal.open or self.engine_depth:
            return
        # A subclass that calls its parent's `step` fires the hooks twice.
        self.stepping.append(optimizer)
        if len(self.stepping) > 1:
            return
        with session.shielded():
            caller = sites.caller()
            self.step_site = caller.site
            tracked = self._named(optimizer)
            with_gradients = [tensor for tensor in tracked.tensors if tensor.grad is not None]
            self._had_gradients = bool(with_gradients)
            session.weights.note_starting_values(with_gradients)
            session.weights.see_late_gradients(with_gradients)
            if session.scaler.stepping_at is None:
                scale = session.weights.scale_still_applied(tracked.tensors)
                call = Call(
                    kind="step",
                    site=caller.site,
                    direct=caller.direct,
                    optimizer=tracked.record.index,
                    scaled=scale is not None,
                    scale=scale,
                )
                session.tally.record(call)

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        session = self._session
        if not self.stepping:
            return
        self.stepping.pop()
        if self.stepping or not session.journal.open:
            return
        with session.shielded():
            tracked = self.track(optimizer)
            scale = session.scaler.stepping_at
            # A fused optimizer is stepped even when the scaler found an inf, and then does nothing.
            if bool(getattr(optimizer, "found_inf", False)):
                session.tally.attempted(tracked, "skipped", scale)
            # With a closure, backward runs inside the step.
            elif not self._had_gradients and self._lacks_gradients(tracked):
                if session.tally.backwards or session.tally.forwards:
                    session.tally.attempted(tracked, "no-gradients", scale)
            elif tracked.rate_is_zero:
                session.tally.attempted(tracked, "zero-lr", scale)
            else:
                session.autocast.weights_updated(self.step_site, set(map(id, tracked.tensors)))
                session.tally.attempted(tracked, "applied", scale)
            if scale is None:
                session.tally.consider_stopping()

    def _lacks_gradients(self, tracked: Tracked) -> bool:
        trainable = [tensor for tensor in tracked.tensors if tensor.requires_grad]
        is_empty_shard = self._session.weights.holds_none_of(trainable)
        return not is_empty_shard and all(tensor.grad is None for tensor in tracked.tensors)

    def _parameter_added(self, module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
        # FSDP swaps parameters in and out around every forward pass.
        if self.tracked and parameter is not None and self._session.journal.open and name not in module._parameters:
            self._session.weights.added_after_optimizer(parameter, sites.caller().site, len(self.tracked))


def _library_of(optimizer: torch.optim.Optimizer) -> str:
    return type(optimizer).__module__.partition(".")[0]


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float | torch.Tensor) else None
