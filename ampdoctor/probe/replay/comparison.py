"""Measures how far the real pass is from its twin, and where the distance arises."""

import math
from collections.abc import Sequence

import torch
from torch.linalg import vector_norm

from ampdoctor.model.tensors import ErrorSource, GradientError
from ampdoctor.probe import values
from ampdoctor.probe.models import Models
from ampdoctor.probe.ops.table import Row
from ampdoctor.probe.replay.shadows import Shadow, in_fp32

_MOST_SOURCES = 200
_LEAST_GAIN = 0.005
_SAMPLE = 65_536


class Comparison:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._gains: list[tuple[Row, Row, torch.Tensor]] = []
        self._underflows: list[tuple[Row, torch.Tensor]] = []
        self._gradients: dict[str, tuple[int, torch.Tensor]] = {}

    def see_output(self, row: Row, real: torch.Tensor, shadow: Shadow, sources: Sequence[Shadow]) -> None:
        if row.phase == "backward":
            if real.dtype is torch.float16:
                twin = values.sample(in_fp32(real), _SAMPLE)
                self._underflows.append((row, _relative_error(twin.half(), twin)))
            return
        rounded_before = next((source.rounded_by for source in sources if source.rounded_by), None)
        rounds = real.dtype in values.HALF and row.name != "_to_copy"
        shadow.rounded_by = row if rounds else rounded_before
        if shadow.borrowed:
            return
        shadow.error = _relative_error(values.sample(real, _SAMPLE), values.sample(in_fp32(real), _SAMPLE))
        inherited = [each.error for each in sources if each.error is not None and each.error.device == real.device]
        gain = shadow.error - torch.stack(inherited).max() if inherited else shadow.error
        # An fp32 op or a softmax only magnifies what an earlier op rounded.
        blamed = row if rounds and "softmax" not in row.name else rounded_before or row
        self._gains.append((row, blamed, gain))

    def see_gradient(self, name: str, gradient: torch.Tensor) -> None:
        twin = in_fp32(gradient).float()
        squares = torch.stack([vector_norm(each) for each in (twin, gradient - twin, gradient.float())]).double() ** 2
        _, earlier = self._gradients.get(name, (0, 0))
        self._gradients[name] = (gradient.numel(), squares + earlier)

    def gradients(self) -> tuple[GradientError, ...]:
        norms = map(math.sqrt, values.read([each for _, squares in self._gradients.values() for each in squares]))
        return tuple(
            GradientError(
                name=name, size=size, reference_norm=next(norms), error_norm=next(norms), all_zero=not next(norms)
            )
            for name, (size, _) in self._gradients.items()
        )

    def sources(self) -> tuple[ErrorSource, ...]:
        """For each module, the op across which the error grew most. The largest come first."""
        worst: dict[str, ErrorSource] = {}
        for (row, blamed, _), gain in zip(self._gains, values.read([each[2] for each in self._gains]), strict=True):
            module = self._models.name(blamed.place)
            if _LEAST_GAIN < gain < math.inf and (module not in worst or gain > worst[module].gain):
                worst[module] = ErrorSource(module=module, site=blamed.site, op=row.name, gain=gain)
        return tuple(sorted(worst.values(), key=lambda source: -source.gain)[:_MOST_SOURCES])

    def underflow(self) -> ErrorSource | None:
        losses = zip(values.read([loss for _, loss in self._underflows]), self._underflows, strict=True)
        finite = [(loss, row) for loss, (row, _) in losses if math.isfinite(loss)]
        if not finite:
            return None
        loss, row = max(finite, key=lambda pair: pair[0])
        return ErrorSource(module=self._models.name(row.place), site=row.site, op=row.name, gain=loss)


def _relative_error(real: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    # Masks hold infinities, or numbers so large that they would hide everything else.
    unmasked = twin > -1e4
    difference: torch.Tensor = vector_norm((real - twin).where(unmasked, 0))
    size: torch.Tensor = vector_norm(twin.where(unmasked, 0))
    return (difference / size).nan_to_num(0, posinf=torch.inf)
