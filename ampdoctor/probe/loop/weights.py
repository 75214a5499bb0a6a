"""Keeps what has been seen of each trainable tensor: its gradients, and whether it has moved."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ampdoctor.model.site import Site
from ampdoctor.probe import internals, values
from ampdoctor.probe.loop.fingerprints import Fingerprint
from ampdoctor.probe.loop.in_flight import InFlightGradients
from ampdoctor.probe.loop.inventory import describe_parameters
from ampdoctor.probe.ops.ranges import Reading
from ampdoctor.probe.ops.tags import tag_of

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


@dataclass(slots=True)
class History:
    start: Fingerprint | None = None
    moved: bool = False
    changed: float | None = None
    grad_dtype: torch.dtype | None = None
    gradient: tuple[float, float] | None = None
    """The range of its gradient after the last backward pass, until the next update."""
    scale: float | None = None
    """The loss scale that is still in that gradient."""
    unscaled_backward: Site | None = None
    """A pass with no loss scale that added to that gradient."""
    added_at: Site | None = None
    optimizers_before: int = 0


class Weights:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._histories: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._seen_trainable = False
        self.in_flight = InFlightGradients()
        self._nonfinite_in_flight: list[Reading | None] = []

    def history(self, tensor: torch.Tensor) -> History:
        found: History | None = self._histories.get(tensor)
        if found is None:
            found = self._histories[tensor] = History()
        return found

    def trainable(self) -> list[torch.Tensor]:
        in_models = [weight for _, weight, _ in self._session.models.parameters() if weight.requires_grad]
        held = [tensor for each in self._session.optimizers.tracked for tensor in each.tensors]
        held = [tensor for tensor in held if tensor.requires_grad or tensor.grad is not None]
        return list({id(tensor): tensor for tensor in [*in_models, *held]}.values())

    def names_of(self, tensors: list[torch.Tensor]) -> Iterable[str]:
        wanted = set(map(id, tensors))
        return (name for name, weight, _ in self._session.models.parameters() if id(weight) in wanted)

    def added_after_optimizer(self, parameter: torch.Tensor, site: Site | None, optimizers: int) -> None:
        history = self.history(parameter)
        history.added_at, history.optimizers_before = site, optimizers

    def backward_begins(self) -> None:
        trainable = self.trainable()
        self.note_starting_values(trainable)
        if self._session.scaler.is_in_use:
            self._forget_cleared(trainable)
        self.in_flight.expect([weight for each in self._session.optimizers.tracked for weight in each.driven])

    def note_starting_values(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            history = self.history(tensor)
            if history.start is None and (plain := values.readable(tensor)) is not None:
                history.start = Fingerprint.of(plain)

    def backward_ended(self, scale: float | None, site: Site | None) -> set[int]:
        """Returns the identities of the tensors whose gradient this pass changed."""
        reached = set()
        for tensor, bounds in self._gradient_ranges(self.trainable()):
            history = self.history(tensor)
            if bounds != history.gradient and not (history.gradient is None and bounds == (0, 0)):
                reached.add(id(tensor))
                history.scale = scale
                history.unscaled_backward = site if scale is None else history.unscaled_backward
            self._see_gradient(tensor, bounds)
        self._see_arrivals()
        return reached

    def _see_arrivals(self) -> None:
        arrivals = self.in_flight.take()
        bounds = values.read([bound for each in arrivals for bound in each.bounds])
        self._nonfinite_in_flight = []
        for arrival, low, high in zip(arrivals, bounds[::2], bounds[1::2], strict=True):
            self._see_gradient(arrival.weight, (low, high))
            self.history(arrival.weight).grad_dtype = arrival.dtype
            if not math.isfinite(_magnitude((low, high))):
                self._nonfinite_in_flight.insert(0, arrival.reading)

    def unscaled_backward_in(self, tensors: list[torch.Tensor]) -> Site | None:
        self._forget_cleared(tensors)
        return next(filter(None, (self.history(tensor).unscaled_backward for tensor in tensors)), None)

    def _forget_cleared(self, tensors: list[torch.Tensor]) -> None:
        marked = [tensor for tensor in tensors if self.history(tensor).unscaled_backward]
        kept = {id(tensor) for tensor, bounds in self._gradient_ranges(marked) if bounds != (0, 0)}
        for tensor in marked:
            if id(tensor) not in kept:
                self.history(tensor).unscaled_backward = None

    def unscaled(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                self.history(tensor).scale = None

    def scale_still_applied(self, tensors: list[torch.Tensor]) -> float | None:
        """The loss scale, if it is still in these gradients. A script may have divided it out by hand."""
        scaled = [tensor for tensor in tensors if (self.history(tensor).scale or 1) != 1]
        overflowed = None
        for tensor, bounds in self._gradient_ranges(scaled[:4] + scaled[-4:]):
            history = self.history(tensor)
            before, now = _magnitude(history.gradient or bounds), _magnitude(bounds)
            if 0 < before < math.inf:
                return history.scale if math.isclose(now, before, rel_tol=0.01) else None
            if not math.isfinite(now):
                overflowed = history.scale
        return overflowed

    def see_late_gradients(self, tensors: list[torch.Tensor]) -> None:
        """Master copies get their gradients from the script, after backward."""
        unseen = [tensor for tensor in tensors if self.history(tensor).gradient is None]
        for tensor, bounds in self._gradient_ranges(unseen):
            self._see_gradient(tensor, bounds)

    def any_gradient(self, tensors: list[torch.Tensor]) -> bool:
        return any(self.history(tensor).gradient not in (None, (0, 0)) for tensor in tensors)

    def gradients_finite(self, tensors: list[torch.Tensor]) -> bool:
        return all(math.isfinite(_magnitude(self.history(tensor).gradient or (0, 0))) for tensor in tensors)

    def readings_of_nonfinite_gradients(self) -> list[Reading | None]:
        broken = [tensor for tensor in self.trainable() if not self.gradients_finite([tensor])]
        gradients = [internals.local_part(tensor.grad) for tensor in broken if tensor.grad is not None]
        return self._nonfinite_in_flight or [tag_of(gradient).reading for gradient in gradients]

    def holds_none_of(self, tensors: list[torch.Tensor]) -> bool:
        """A rank's shard may miss every trainable tensor. The other ranks then show whether they train."""
        return bool(tensors) and not any(internals.local_part(tensor).numel() for tensor in tensors)

    def attempted(self, tensors: list[torch.Tensor], *, applied: bool) -> None:
        for tensor in tensors:
            history = self.history(tensor)
            history.gradient = history.scale = history.unscaled_backward = None
            if applied and (plain := values.readable(tensor)) is not None:
                tag_of(plain).reading = None

    def any_moved(self) -> bool:
        tensors = self.trainable()
        if not any(self.history(tensor).moved for tensor in tensors):
            self._compare(tensors)
        return any(self.history(tensor).moved for tensor in tensors)

    def moved_since_backward(self) -> bool:
        """For a loop with no optimizer. A few tensors that had a gradient are enough to tell."""
        watched = [tensor for tensor in self.trainable() if self.any_gradient([tensor])][-8:]
        if not self._compare(watched):
            return False
        self._compare(self.trainable())
        for tensor in self.trainable():
            self.history(tensor).start = None
        return True

    def describe(self) -> None:
        trainable = self.trainable()
        # When `main()` has returned, its model is gone and the last description stands.
        if trainable or not self._seen_trainable:
            self._seen_trainable = bool(trainable)
            self._compare(trainable)
            self._session.journal.write(describe_parameters(self._session))

    def _see_gradient(self, tensor: torch.Tensor, bounds: tuple[float, float]) -> None:
        history = self.history(tensor)
        history.gradient = bounds
        history.grad_dtype = tensor.grad.dtype if tensor.grad is not None else None

    def _compare(self, tensors: list[torch.Tensor]) -> bool:
        compared = []
        for tensor in tensors:
            history, plain = self.history(tensor), values.readable(tensor)
            if history.start is not None and plain is not None:
                if (difference := history.start.compare(plain)) is None:
                    history.start = Fingerprint.of(plain)
                else:
                    compared.append((history, difference))
        answers = values.read([scalar for _, difference in compared for scalar in difference])
        for (history, _), moved, changed in zip(compared, answers[::2], answers[1::2], strict=True):
            history.moved, history.changed = history.moved or bool(moved), changed
        return any(answers[::2])

    def _gradient_ranges(self, tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, tuple[float, float]]]:
        pairs = [(tensor, values.readable(tensor.grad)) for tensor in tensors if tensor.grad is not None]
        readable = [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]
        bounds = values.ranges([gradient for _, gradient in readable])
        return [(tensor, each) for (tensor, _), each in zip(readable, bounds, strict=True)]


def _magnitude(bounds: tuple[float, float]) -> float:
    return max(bounds[1], -bounds[0])
