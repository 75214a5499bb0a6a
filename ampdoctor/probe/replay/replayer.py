"""Decides which passes are replayed, and reports each.

None of the script's code runs twice and none of its tensors is written, so the replay cannot disturb the run.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ampdoctor.model.plan import Plan
from ampdoctor.model.tensors import Replay
from ampdoctor.probe import internals, values
from ampdoctor.probe.journal import Journal
from ampdoctor.probe.models import Models
from ampdoctor.probe.ops.kinds import OpKind, tensors_in
from ampdoctor.probe.ops.table import Row
from ampdoctor.probe.replay import attention, shadows, twins
from ampdoctor.probe.replay.comparison import Comparison
from ampdoctor.probe.replay.memory import memory_budget

_MOST_PASSES = 8
_NO_MEMORY = "an fp32 copy of the activations would not fit in memory"


class Replayer:
    def __init__(self, plan: Plan, journal: Journal, models: Models) -> None:
        self._plan = plan
        self._journal = journal
        self._models = models
        self._shadows = shadows.Shadows()
        self._comparison = Comparison(models)
        self._wanted = plan.reference and plan.record_ops
        self._hooks: list[RemovableHandle] = []
        self._passes = 0
        self._compared: set[str] = set()
        self._opaque: set[str] = set()
        self._budget: float | None = None
        self._taken = 0
        self.active = False

    def forward_begins(self) -> None:
        if self._wanted and not self.active and torch.is_grad_enabled():
            self.active = True

    def attempt_ended(self, optimized: Iterable[str]) -> None:
        """Replay another pass if no gradient of some optimizer has been compared yet."""
        if self._plan.reference and self._plan.record_ops and self._passes < _MOST_PASSES:
            self._wanted = self._wanted or self._compared.isdisjoint(optimized)

    def abandon(self, reason: str) -> None:
        if self.active:
            self.end_pass()
            self._passes = _MOST_PASSES
            self._journal.write(Replay(abandoned=reason))

    def gave_way_to(self, error: Exception) -> bool:
        """Frees the replay's memory if the script's own op lacked it."""
        if not (self._taken and _is_out_of_memory(error)):
            return False
        self.abandon(_NO_MEMORY)
        return True

    def before(
        self, kind: OpKind, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor], plain: bool
    ) -> None:
        if not plain:
            if any(tensor.dtype in values.HALF for tensor in tensors):
                self.abandon("the model uses a tensor subclass, such as DTensor")
        elif kind.written and self._has_twin(kind, tensors, ()):
            with self._unless_out_of_memory():
                for tensor in kind.written_tensors(args, kwargs):
                    if _is_shadowable(tensor):
                        self._shadows.make_writable(tensor)
                        self._taken += 4 * tensor.numel()

    def after(
        self,
        func: Any,
        kind: OpKind,
        row: Row,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        result: Any,
    ) -> None:
        if not self.active:
            return
        written = kind.written_tensors(args, kwargs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        outputs = written or tensors_in(results)
        if not any(map(_is_shadowable, outputs)):
            return
        if not self._has_twin(kind, tensors, outputs) or not all(map(_is_shadowable, written)):
            if twins.is_opaque(kind) and any(map(shadows.shadow_of, tensors)):
                self._opaque.add(kind.name)
            # An op of another library may write to any argument.
            for tensor in tensors if kind.is_collective else written:
                shadows.forget(tensor)
            return
        needed = 4 * sum(output.numel() for output in outputs)
        if attention.is_fused_attention(kind.name):
            if kind.argument("dropout_p", args, kwargs):
                self.abandon("a fused attention kernel draws its own dropout masks")
                return
            needed += attention.scores_size(lambda name: kind.argument(name, args, kwargs))
        if self._has_room(needed, outputs[0]):
            with self._unless_out_of_memory():
                self._replay(func, kind, row, args, kwargs, tensors, results, written)

    def _replay(
        self,
        func: Any,
        kind: OpKind,
        row: Row,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        results: list[Any],
        written: list[torch.Tensor],
    ) -> None:
        sources = [shadow for shadow in map(shadows.shadow_of, tensors) if shadow is not None]
        if kind.name == "_to_copy" and not sources:
            if tensors[0].dtype in values.HALF and results[0].dtype is torch.float32:
                return
            is_weight = isinstance(tensors[0], torch.nn.Parameter) and tensors[0].dtype is torch.float32
            if is_weight and tensors[0].device == results[0].device:
                self._shadows.attach(results[0], tensors[0].detach(), borrowed=True)
                return
        try:
            twin = twins.twin_results(func, kind, args, kwargs, results)
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise
            self._opaque.add(kind.name)
            for tensor in written:
                shadows.forget(tensor)
            return
        if written:
            return
        pairs = zip(results, twin if isinstance(twin, list | tuple) else [twin], strict=False)
        for position, (real, wide) in enumerate(pairs):
            if _is_shadowable(real) and _is_shadowable(wide) and real.shape == wide.shape:
                shadow = self._shadows.attach(real, wide.float())
                if position == 0 or row.phase == "backward":
                    self._comparison.see_output(row, real, shadow, sources)

    def backward_begins(self) -> None:
        """Gradients are taken as they arrive, before accumulation, clipping or an all-reduce."""
        if self.active:
            trainable = [(name, weight) for name, weight, _ in self._models.parameters() if weight.requires_grad]
            self._hooks = [weight.register_hook(partial(self._see_gradient, name)) for name, weight in trainable]

    def backward_ended(self, loss: torch.Tensor | None, scaled: bool) -> None:
        if not self.active:
            return
        gradients = self._comparison.gradients()
        finite = all(math.isfinite(gradient.error_norm) for gradient in gradients)
        if self._taken:
            self._journal.write(
                Replay(
                    loss=None if loss is None else float(loss.sum()),
                    reference_loss=None if loss is None else float(shadows.in_fp32(loss).sum()),
                    scaled=scaled,
                    gradients=gradients if finite else (),
                    sources=self._comparison.sources() if finite else (),
                    underflow=self._comparison.underflow() if finite else None,
                    opaque_ops=tuple(sorted(self._opaque)),
                )
            )
        if finite:
            self._compared.update(gradient.name for gradient in gradients)
        self._passes += 1
        self.end_pass()

    def _see_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if self.active and gradient is not None and _is_shadowable(gradient):
            with internals.unobserved(), self._unless_out_of_memory():
                self._comparison.see_gradient(name, gradient)

    def end_pass(self) -> None:
        self.active = self._wanted = False
        self._taken = 0
        self._shadows.release()
        while self._hooks:
            self._hooks.pop().remove()
        self._comparison = Comparison(self._models)

    def _has_twin(self, kind: OpKind, tensors: list[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        floats = [tensor for tensor in tensors if tensor.dtype in values.FLOATS]
        if not floats or twins.keeps_real_result(kind) or twins.is_opaque(kind):
            return False
        if any(tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta for tensor in tensors):
            return False
        return any(tensor.dtype in values.HALF for tensor in (*floats, *outputs)) or any(map(shadows.shadow_of, floats))

    def _has_room(self, needed: int, like: torch.Tensor) -> bool:
        if self._budget is None:
            self._budget = memory_budget(like, self._plan.emulate is not None)
        self._taken += needed
        if self._taken > self._budget:
            # The running total ignores what has been freed, so count what is alive before giving up.
            self._taken = self._shadows.size() + needed
            if self._taken > self._budget:
                self.abandon(_NO_MEMORY)
        return self.active

    @contextlib.contextmanager
    def _unless_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            self.abandon(_NO_MEMORY)


def _is_shadowable(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.dtype in (*values.HALF, torch.float32)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or internals.has_own_dispatch(tensor))
        and tensor.numel() > 0
    )


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error)
