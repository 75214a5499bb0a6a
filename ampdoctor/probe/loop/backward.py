"""Follows backward passes, and reads what each left on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch

from ampdoctor.model.tensors import AbsorbedOverflow, FirstNonFinite
from ampdoctor.model.training import Call
from ampdoctor.probe import internals, sites, values
from ampdoctor.probe.loop.scaled_losses import Scaling, scaling_of
from ampdoctor.probe.ops.kinds import tensors_in
from ampdoctor.probe.ops.ranges import Reading
from ampdoctor.probe.ops.tags import tag_of
from ampdoctor.probe.patching import wrap

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

_MOST_NONFINITE = 12


class BackwardWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._nonfinite_written = 0
        self._took_scaled_gradient = self._reported_absorbed = self._scaled_pass_reached_nothing = False
        self.scaled_by_engine: Scaling | None = None
        """For the next pass, where an engine scales the loss out of sight."""
        self.depth = 0
        self.nested = False
        """A reentrant checkpoint is running the backward of what it recomputed."""

    def attach(self) -> None:
        session = self._session

        @wrap(torch.autograd, "backward")
        def _(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.depth or not session.journal.open:
                return self._run(backward, args, kwargs)
            roots = tensors_in([args[0] if args else kwargs.get("tensors")])
            with session.shielded():
                loss = self._begin(roots)
            session.recorder.cover_this_thread()
            with session.noting_errors():
                result = self._run(backward, args, kwargs)
            with session.shielded():
                self._end(loss, given_gradients=(args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is not None)
            return result

        @wrap(torch.autograd, "grad")
        def _(grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if session.journal.open and not self.depth:
                with session.shielded():
                    roots = tensors_in([args[0] if args else kwargs.get("outputs")])
                    self._took_scaled_gradient |= scaling_of(roots) is not None
            return self._run(grad, args, kwargs)

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        was_nested, self.nested = self.nested, internals.running_node() is not None
        self.depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self.depth -= 1
            self.nested = was_nested

    def _begin(self, roots: list[torch.Tensor]) -> _Loss:
        session = self._session
        session.begin_training()
        session.tally.backward_begins()
        session.weights.backward_begins()
        session.replay.backward_begins()
        scaling, self.scaled_by_engine = self.scaled_by_engine or scaling_of(roots), None
        tensor, scale = (scaling.loss, scaling.scale) if scaling else (next(iter(roots), None), None)
        loss = _Loss(values.readable(tensor) if tensor is not None else None, scale)
        # A gradient penalty puts scaled gradients in the loss, which then overflows while the scaler calibrates.
        loss.may_be_calibrating = self._took_scaled_gradient and not loss.finite
        self._took_scaled_gradient = False
        caller = sites.caller()
        session.tally.record(
            Call(
                kind="backward",
                site=caller.site,
                direct=caller.direct,
                scaled=scale is not None,
                value=None if loss.may_be_calibrating else loss.value,
                scale=scale,
            )
        )
        return loss

    def _end(self, loss: _Loss, *, given_gradients: bool) -> None:
        session = self._session
        session.ranges.read()
        session.meanings.read_labels()
        session.replay.backward_ended(loss.tensor, loss.scale is not None)
        # A script may take scaled gradients of its activations first, and pass them on in a second backward pass.
        may_carry_scale = given_gradients or self._scaled_pass_reached_nothing
        reached = session.weights.backward_ended(loss.scale, None if may_carry_scale else sites.caller().site)
        self._scaled_pass_reached_nothing |= loss.scale is not None and not reached
        session.autocast.backward_ended(reached)
        reading = tag_of(loss.tensor).reading if loss.tensor is not None else None
        first = reading.culprit.row if reading and reading.culprit else None
        calibrating = loss.may_be_calibrating and (first is None or first.phase == "backward")
        if not loss.finite:
            self._blame([reading], loss.scale if calibrating else None)
        else:
            self._blame(session.weights.readings_of_nonfinite_gradients(), loss.scale)
        if loss.finite:
            self._report_absorbed_overflow()
        session.ranges.first_overflow = None
        session.tally.backward_ended(None if calibrating else loss.value)

    def blame_unused_loss(self) -> None:
        """A script may test its loss for NaN and give up, without any backward pass."""
        if not self._session.tally.backwards:
            self._blame([self._session.ranges.last_scalar], None)

    def _report_absorbed_overflow(self) -> None:
        session = self._session
        first = session.ranges.first_overflow
        if first and first.row and first.input_magnitude and not self._reported_absorbed:
            self._reported_absorbed = True
            op = session.ops.describe(first.row)
            session.journal.write(AbsorbedOverflow(op=op, input_magnitude=first.input_magnitude))

    def _blame(self, readings: list[Reading | None], scale: float | None) -> None:
        culprits = [reading.culprit for reading in readings if reading and reading.culprit and reading.culprit.row]
        # Gradients reach the last parameters first.
        if not culprits or self._nonfinite_written >= _MOST_NONFINITE or (row := culprits[-1].row) is None:
            return
        self._nonfinite_written += 1
        value: Literal["inf", "nan"] = "nan" if math.isnan(culprits[-1].high) else "inf"
        self._session.journal.write(
            FirstNonFinite(
                op=self._session.ops.describe(row),
                value=value,
                input_magnitude=culprits[-1].input_magnitude,
                scale=scale,
            )
        )


class _Loss:
    """The loss before any scaling."""

    def __init__(self, tensor: torch.Tensor | None, scale: float | None) -> None:
        self.tensor = tensor
        self.scale = scale
        self.value = None if tensor is None else float(tensor.float().mean())
        self.finite = self.value is None or math.isfinite(self.value)
        self.may_be_calibrating = False
