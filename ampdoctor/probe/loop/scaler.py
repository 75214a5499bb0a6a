"""Follows GradScaler, and hurries its search for a scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch

from ampdoctor.model.training import Call, Scaler
from ampdoctor.probe import internals, sites, values
from ampdoctor.probe.imports import when_imported
from ampdoctor.probe.loop import scaled_losses
from ampdoctor.probe.ops.kinds import tensors_in
from ampdoctor.probe.patching import Wrapper, wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

LOWEST_SCALE = 2.0**-10
# Close enough together that the first scale to work loses no more of the small gradients than the scaler's own would.
_LADDER = (2.0**10, 2.0**5, 1.0, LOWEST_SCALE)


class ScalerWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names: dict[int, str] = {}
        self._overflowed = self.is_in_use = False
        self.stepping_at: float | None = None
        """The scale, while `scaler.step` runs."""

    def attach(self) -> None:
        self._follow(torch.amp.GradScaler)
        when_imported("torch.distributed.fsdp.sharded_grad_scaler", lambda fsdp: self._follow(fsdp.ShardedGradScaler))
        self._follow_clipping()

    def lower_scale(self, scale: float, lowest: float = LOWEST_SCALE) -> float:
        """Halving from 65536 can take twenty attempts, and never ends if no scale works."""
        lower = next((rung for rung in _LADDER if lowest <= rung < scale), None)
        if lower is None or not self._session.plan.hurry_scaler:
            return scale
        self._session.journal.changed("after a skipped update, the loss scale was lowered faster than by halving")
        return lower

    def _follow(self, scaler_class: type) -> None:
        session = self._session

        def wrap_own(name: str) -> Callable[[Wrapper], Wrapper]:
            """FSDP's scaler inherits some methods, and replaces others without calling them."""
            is_own = name in vars(scaler_class) and (name != "__init__" or scaler_class is torch.amp.GradScaler)
            return wrap(scaler_class, name) if is_own else lambda wrapper: wrapper

        @wrap_own("__init__")
        def _(init: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
            init(scaler, *args, **kwargs)
            with session.shielded():
                caller = sites.caller()
                asked = bool(args[5] if len(args) > 5 else kwargs.get("enabled", True))
                described = Scaler(site=caller.site, asked=asked, enabled=scaler.is_enabled(), direct=caller.direct)
                session.tally.record(described)
                self.is_in_use |= described.enabled

        @wrap_own("scale")
        def _(scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
            result = scale(scaler, outputs)
            if self._is_live(scaler):
                with session.shielded():
                    for loss, scaled in zip(tensors_in([outputs]), tensors_in([result]), strict=False):
                        scaled_losses.mark(scaled, scaled_losses.Scaling(loss.detach(), _scale_of(scaler)))
                    self._record("scale", scaler)
            return result

        @wrap_own("unscale_")
        def _(unscale: Callable[..., None], scaler: Any, optimizer: Any) -> None:
            if not self._is_live(scaler):
                return unscale(scaler, optimizer)
            if self.stepping_at is None:
                with session.shielded():
                    self._record("unscale", scaler, optimizer)
            with session.noting_errors():
                unscale(scaler, optimizer)
            with session.shielded():
                session.weights.unscaled(optimizer)
            return None

        @wrap_own("step")
        def _(step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_live(scaler):
                return step(scaler, optimizer, *args, **kwargs)
            with session.shielded():
                self._record("scaler-step", scaler, optimizer)
                self.stepping_at = scale = _scale_of(scaler) or 1.0
                attempts = session.tally.attempts
            try:
                with session.noting_errors():
                    result = step(scaler, optimizer, *args, **kwargs)
            finally:
                self.stepping_at = None
            with session.shielded():
                if session.tally.attempts == attempts:
                    session.optimizers.skipped(optimizer, scale)
                self._overflowed |= session.tally.overflowed_with_finite_loss
            return result

        @wrap_own("update")
        def _(update: Callable[..., None], scaler: Any, new_scale: Any = None) -> None:
            if not self._is_live(scaler):
                return update(scaler, new_scale)
            with session.shielded():
                self._record("update", scaler)
            with session.noting_errors():
                update(scaler, new_scale)
            with session.shielded():
                if self._overflowed and new_scale is None and (scale := internals.loss_scale_of(scaler)) is not None:
                    scale.fill_(self.lower_scale(float(scale)))
                self._overflowed = False
                session.tally.consider_stopping()
            return None

    def _follow_clipping(self) -> None:
        session = self._session

        def clip(function: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not session.journal.open:
                return function(parameters, *args, **kwargs)
            parameters = parameters if isinstance(parameters, torch.Tensor) else list(parameters)
            with session.shielded():
                caller = sites.caller()
                limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
                tensors = tensors_in([parameters])
                scale = session.weights.scale_still_applied(tensors)
                session.tally.record(
                    Call(
                        kind="clip",
                        site=caller.site,
                        direct=caller.direct,
                        optimizer=session.optimizers.holder_of(tensors),
                        scaled=scale is not None,
                        value=float(limit) if isinstance(limit, int | float | torch.Tensor) else None,
                        scale=scale,
                    )
                )
            return function(parameters, *args, **kwargs)

        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrap(torch.nn.utils, name)(clip)
            wrap(torch.nn.utils.clip_grad, name)(clip)

    def _is_live(self, scaler: Any) -> bool:
        return self._session.journal.open and bool(scaler.is_enabled())

    def _record(
        self, kind: Literal["scale", "unscale", "scaler-step", "update"], scaler: Any, optimizer: Any = None
    ) -> None:
        caller = sites.caller()
        # Under `watch`, it may have been built before the probe came.
        if not self.is_in_use:
            self.is_in_use = True
            self._session.tally.record(Scaler(site=caller.site, asked=True, enabled=True, direct=caller.direct))
        if id(caller.site) not in self._names:
            self._names[id(caller.site)] = sites.name_of(scaler, caller.frame)
        held = self._session.optimizers.track(optimizer).tensors if optimizer is not None else []
        self._session.tally.record(
            Call(
                kind=kind,
                site=caller.site,
                direct=caller.direct,
                optimizer=None if optimizer is None else self._session.optimizers.index_of(optimizer),
                scaler_name=self._names[id(caller.site)],
                scale=_scale_of(scaler),
                unscaled_backward=self._session.weights.unscaled_backward_in(held),
            )
        )


def _scale_of(scaler: Any) -> float | None:
    scale = internals.loss_scale_of(scaler)
    return None if scale is None else values.read([scale.reshape(())])[0]
