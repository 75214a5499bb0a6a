"""Sees gradients as they arrive, for engines that move them out of `.grad` before backward returns."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from ampdoctor.probe import internals, values
from ampdoctor.probe.ops.ranges import Reading
from ampdoctor.probe.ops.tags import tag_of


@dataclass(frozen=True, slots=True)
class Arrival:
    weight: torch.Tensor
    dtype: torch.dtype
    bounds: tuple[torch.Tensor, torch.Tensor]
    reading: Reading | None


class InFlightGradients:
    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._arrivals: list[Arrival] = []

    def expect(self, weights: list[torch.Tensor]) -> None:
        self.take()
        self._hooks = [weight.register_hook(partial(self._see, weight)) for weight in weights if weight.requires_grad]

    def take(self) -> list[Arrival]:
        while self._hooks:
            self._hooks.pop().remove()
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def _see(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        with internals.unobserved():
            if gradient is not None and (plain := values.readable(gradient)) is not None:
                self._arrivals.append(Arrival(weight, gradient.dtype, torch.aminmax(plain), tag_of(plain).reading))
