"""The dispatch mode that every op passes through. This is the hot path."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ampdoctor.model.site import Site
from ampdoctor.model.tensors import Phase
from ampdoctor.probe import internals, sites
from ampdoctor.probe.models import Place
from ampdoctor.probe.ops import provenance
from ampdoctor.probe.ops.kinds import OpKind, tensors_in
from ampdoctor.probe.ops.meanings import WATCHED_OPS
from ampdoctor.probe.ops.ranges import UNINITIALISED, Reading
from ampdoctor.probe.ops.table import Row
from ampdoctor.probe.ops.tags import Tag, tag_of
from ampdoctor.probe.ops.transparency import undo_linear_promotion
from ampdoctor.probe.values import FLOATS, HALF

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session

Where = tuple[Place | None, Site | None, torch.dtype | None]
"""The module, the user's line, and the dtype of the autocast region."""

_NOWHERE: Where = (None, None, None)
_MOST_NODES = 500_000
_MOST_DTYPES = 6


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled under the probe, and the guard against it costs time on every op.
        return False

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._kinds: dict[int, tuple[Any, OpKind]] = {}
        # Autograd numbers its nodes for each thread, and CUDA recomputes checkpoints on a thread of its own.
        self._made_in_forward: dict[int, Where] = {}
        self._made_in_backward: dict[int, Where] = {}
        self._last_number = -1

    def cover_this_thread(self) -> None:
        if self._session.plan.record_ops and not internals.is_active(self):
            self.__enter__()

    def leave_this_thread(self) -> None:
        if internals.is_active(self):
            self.__exit__(None, None, None)

    def is_covered(self) -> bool:
        """By a mode of the script's own, which must be left first."""
        return internals.is_active(self) and internals.innermost_mode() is not self

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        session = self._session
        kwargs = kwargs or {}
        if not session.journal.open:
            return func(*args, **kwargs)
        known = self._kinds.get(id(func))
        if known is None:
            known = self._kinds[id(func)] = (func, OpKind(func))
        kind = known[1]

        sources: list[Tag] = []
        readings: list[Reading] = []
        try:
            phase, where = self.locate()
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            plain = not types or not any(map(internals.has_own_dispatch, tensors))
            measuring = session.training_began and plain and phase != "optimizer" and not kind.is_collective
            replaying = session.replay.active and phase != "optimizer" and not kind.is_view
            if not kind.is_view:
                sources = [tag_of(tensor if plain else internals.local_part(tensor)) for tensor in tensors]
                if measuring and not kind.uninitialised:
                    readings = self._input_readings(kind, tensors, sources)
            if replaying:
                session.replay.before(kind, args, kwargs, tensors, plain)
        except Exception as error:
            session.journal.fault(error)
            return func(*args, **kwargs)

        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if not (replaying and session.replay.gave_way_to(error)):
                with session.shielded():
                    session.failures.op_failed(error, kind, args, kwargs)
                raise
            result = func(*args, **kwargs)

        try:
            if kind.name == "add" and type(result) is torch.Tensor and result.dtype is not tensors[0].dtype:
                result = undo_linear_promotion(tensors, result)
            if isinstance(result, torch.Tensor):
                outputs = [result]
            elif kind.written:
                outputs = kind.written_tensors(args, kwargs)
            else:
                outputs = tensors_in(result) if isinstance(result, list | tuple) else []
            row = self._row(kind, phase, where, tensors, outputs)
            if not kind.is_view and outputs:
                self._follow(kind, row, args, tensors, sources, outputs, readings if measuring else None, plain)
                if replaying:
                    session.replay.after(func, kind, row, args, kwargs, tensors, result)
        except Exception as error:
            session.journal.fault(error)
        return result

    def locate(self) -> tuple[Phase, Where]:
        session = self._session
        calls = session.models.thread.calls
        node = internals.running_node() if session.backward.depth else None
        if node is not None and not calls:
            made = self._made_in_backward if session.backward.nested else self._made_in_forward
            return "backward", made.get(internals.sequence_number_of(node), _NOWHERE)

        # Such as the callbacks with which FSDP and DeepSpeed reduce gradients when backward ends.
        if not calls and (session.optimizers.engine_depth or session.backward.depth):
            return "optimizer", _NOWHERE

        frame = sys._getframe(1)
        autocast = session.autocast.thread.dtype
        where: Where
        if calls:
            call = calls[-1]
            where = (call.place, sites.user_site(frame, call.frame, call.site), autocast)
        elif session.optimizers.stepping and not torch.is_grad_enabled():
            return "optimizer", (None, session.optimizers.step_site, None)
        else:
            where = (None, sites.user_site(frame), autocast)

        # The counter also advances with gradients off, which is how a custom Function's node is found.
        number = internals.next_sequence_number() - 1
        if number != self._last_number:
            self._last_number = number
            made = self._made_in_forward if node is None else self._made_in_backward
            if len(made) > _MOST_NODES:
                made.clear()
            made[number] = where
        return "forward", where

    def _row(
        self, kind: OpKind, phase: Phase, where: Where, tensors: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> Row:
        place, site, autocast = where
        inputs = tuple([tensor.dtype for tensor in tensors[:_MOST_DTYPES]])
        results = tuple([tensor.dtype for tensor in outputs[:_MOST_DTYPES]])
        key = (kind, phase, place, id(site), inputs, results, autocast)
        rows = self._session.ops.rows
        row = rows.get(key)
        if row is None:
            row = Row(kind.name, phase, place, site, inputs, results, autocast)
            if self._session.training_began:
                rows[key] = row
        return row

    def _input_readings(self, kind: OpKind, tensors: list[torch.Tensor], sources: list[Tag]) -> list[Reading]:
        first = 1 if kind.overwrites or kind.name.endswith("_like") or kind.name.startswith("new_") else 0
        return [
            tag.reading or self._session.ranges.of_input(tensor, tag)
            for tensor, tag in zip(tensors[first:], sources[first:], strict=True)
            if tensor.dtype in FLOATS
        ]

    def _follow(
        self,
        kind: OpKind,
        row: Row,
        args: Sequence[Any],
        tensors: list[torch.Tensor],
        sources: list[Tag],
        outputs: list[torch.Tensor],
        readings: list[Reading] | None,
        plain: bool,
    ) -> None:
        session = self._session
        region = session.autocast.thread.region if row.autocast else None
        if kind.name == "copy_" and len(sources) > 1 and tensors[1].dtype is torch.uint8 is not sources[1].dtype:
            provenance.follow_raw_copy(sources[0], sources[1])
        elif kind.name == "_to_copy" and region and outputs[0].dtype in HALF:
            session.autocast.saw_cast(tensors[0])
        for output in outputs:
            tag = tag_of(output if plain else internals.local_part(output))
            dtype = output.dtype
            if dtype in FLOATS:
                if not kind.written:
                    provenance.inherit_origin(kind, tag, dtype, sources, region, row.place is not None)
                if kind.uninitialised and readings is not None:
                    tag.reading = UNINITIALISED
                elif readings is None:
                    tag.reading = None
                elif len(readings) == 1 and kind.name in ("clone", "_to_copy") and _fits(tensors[0].dtype, dtype):
                    tag.reading = readings[0]
                else:
                    tag.reading = session.ranges.measure(row, output, readings)
        if readings is not None and kind.name in WATCHED_OPS and row.phase == "forward":
            session.meanings.see(kind, row, args, sources, outputs[0], tag_of(outputs[0]))


def _fits(source: torch.dtype, target: torch.dtype) -> bool:
    return source is target or (target is torch.float32 and source in HALF)
