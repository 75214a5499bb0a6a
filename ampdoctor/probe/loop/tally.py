"""Counts updates, and decides when the script has been seen to work or to fail."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from ampdoctor.model.events import Event
from ampdoctor.model.process import Progress, Stopped
from ampdoctor.model.training import Attempt
from ampdoctor.probe.loop.scaler import LOWEST_SCALE

if TYPE_CHECKING:
    from ampdoctor.probe.loop.optimizers import Tracked
    from ampdoctor.probe.session import Session

Outcome = Literal["applied", "skipped", "zero-lr", "no-gradients"]
Stage = Literal["loading", "forward", "backward", "update"]

SPARE_ATTEMPTS = 30
MOST_BACKWARDS_PER_ATTEMPT = 1100
_FRUITLESS_ATTEMPTS = 3
_FORWARDS_PER_LOOK = 7
_ATTEMPTS_KEPT = 40
_CALLS_KEPT_PER_ATTEMPT = 24


class Tally:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.forwards = self.backwards = self.attempts = 0
        self.overflowed_with_finite_loss = False
        self._stage: Stage = "loading"
        self._loss: float | None = None
        self._skipped = self._manual_updates = 0
        self._nonfinite_attempts = self._fruitless_attempts = self._bad_looks = 0
        self._backwards_since_attempt = self._calls_since_attempt = 0
        self._finite_loss = True
        self._collapsed = False
        self._reported: Progress | None = None

    def record(self, event: Event) -> None:
        """Only the start of the loop is kept, so that the trace does not grow with it."""
        self._calls_since_attempt += 1
        is_routine = getattr(event, "kind", "") in ("scale", "backward")
        if self.attempts < _ATTEMPTS_KEPT and self._calls_since_attempt < _CALLS_KEPT_PER_ATTEMPT * (
            1 if is_routine else 99
        ):
            self._session.journal.write(event)

    def forward_begins(self) -> None:
        self.forwards += 1
        self._session.optimizers.stepping[1:] = []
        self._session.endings.pass_begins()
        self._enter("forward")

    def check_unused_loss(self) -> None:
        """A loop that skips each batch whose loss is not finite would otherwise run until the time-out."""
        if self.backwards or self.forwards % _FORWARDS_PER_LOOK:
            return
        ranges = self._session.ranges
        ranges.read()
        self._bad_looks = self._bad_looks + 1 if ranges.last_scalar and ranges.last_scalar.culprit else 0
        if self._bad_looks >= _FRUITLESS_ATTEMPTS:
            self._stop("failed", "the loss was not finite")

    def backward_begins(self) -> None:
        if self._backwards_since_attempt and not self._session.optimizers.stepping:
            self._notice_manual_update()
        if not self._backwards_since_attempt:
            self._finite_loss = True
        if self._backwards_since_attempt >= MOST_BACKWARDS_PER_ATTEMPT:
            self._stop("gave-up", f"{self._backwards_since_attempt} backward passes ran without an optimizer step")
        self.backwards += 1
        self._backwards_since_attempt += 1
        self._enter("backward")

    def backward_ended(self, loss: float | None) -> None:
        self._loss = loss
        self._finite_loss &= loss is None or math.isfinite(loss)

    def attempted(self, optimizer: Tracked | None, outcome: Outcome, scale: float | None) -> None:
        """With no optimizer, the script changed its weights itself."""
        session = self._session
        tensors = optimizer.driven or optimizer.tensors if optimizer else session.weights.trainable()
        attempt = Attempt(
            optimizer=optimizer.record.index if optimizer else None,
            outcome=outcome,
            scale=scale,
            finite_loss=self._finite_loss,
            finite_gradients=session.weights.gradients_finite(tensors) and outcome != "skipped",
        )
        self.record(attempt)
        self.attempts += 1
        self._backwards_since_attempt = self._calls_since_attempt = 0
        self._skipped += outcome == "skipped"
        if optimizer:
            optimizer.attempts += 1
            optimizer.updates += outcome == "applied"
        else:
            self._manual_updates += 1

        self.overflowed_with_finite_loss = outcome == "skipped" and attempt.finite_loss
        self._collapsed |= self.overflowed_with_finite_loss and scale is not None and scale <= LOWEST_SCALE
        self._nonfinite_attempts += not attempt.finite_loss
        had_gradient = session.weights.any_gradient(tensors) or self._holds_nothing_trainable()
        fruitless = outcome == "no-gradients" or (outcome != "skipped" and not had_gradient)
        self._fruitless_attempts = self._fruitless_attempts + 1 if fruitless else 0
        session.weights.attempted(tensors, applied=outcome == "applied")
        session.replay.attempt_ended(session.weights.names_of(tensors))
        if outcome == "applied":
            session.endings.recovered()
        if self.attempts == 1:
            session.write_facts()
        self._enter("update")

    def consider_stopping(self) -> None:
        session = self._session
        steps = session.plan.steps
        in_use = list(session.optimizers.in_use())
        most_attempts = max([self._manual_updates, *(each.attempts for each in in_use)])
        if self._collapsed or self._nonfinite_attempts >= 2 * max(1, len(in_use)):
            self._stop("failed")
        elif self._fruitless_attempts >= _FRUITLESS_ATTEMPTS * max(1, len(in_use)):
            self._stop("failed", "every gradient was missing or zero")
        elif self._updates() >= steps and (session.weights.any_moved() or self._holds_nothing_trainable()):
            self._stop("trained")
        elif most_attempts >= 2 * steps + SPARE_ATTEMPTS:
            self._give_up(in_use, most_attempts)

    def report(self) -> None:
        progress = Progress(
            stage=self._stage, updates=self._updates(), skipped=self._skipped, backwards=self.backwards, loss=self._loss
        )
        if progress != self._reported:
            self._reported = progress
            self._session.journal.write(progress)

    def _holds_nothing_trainable(self) -> bool:
        return self._session.weights.holds_none_of(self._session.weights.trainable())

    def _updates(self) -> int:
        if self._manual_updates and not any(each.attempts for each in self._session.optimizers.tracked):
            return self._manual_updates
        in_use = list(self._session.optimizers.in_use())
        return min(
            (each.updates for each in in_use), default=max([0, *(t.updates for t in self._session.optimizers.tracked)])
        )

    def _give_up(self, in_use: list[Tracked], attempts: int) -> None:
        behind = next((each for each in in_use if each.updates < self._session.plan.steps), None)
        if behind is None:
            self._stop("gave-up", f"no weight changed in {attempts} updates")
        else:
            name = f"the {behind.record.kind}" + (f" of line {behind.record.site.line}" if behind.record.site else "")
            did = f"applied {behind.updates} updates" if behind.attempts else "was never stepped"
            self._stop("gave-up", f"{name} {did} in {attempts} attempts")

    def _notice_manual_update(self) -> None:
        if (
            not any(each.attempts for each in self._session.optimizers.tracked)
            and self._session.weights.moved_since_backward()
        ):
            self.attempted(None, "applied", None)
            self.consider_stopping()

    def _enter(self, stage: Stage) -> None:
        changed, self._stage = stage != self._stage, stage
        if self.attempts <= _ATTEMPTS_KEPT and (changed or stage == "update") and self._backwards_since_attempt < 8:
            self.report()

    def _stop(self, why: Literal["trained", "failed", "gave-up"], detail: str = "") -> None:
        self._session.journal.stop(Stopped(why=why, detail=detail))
