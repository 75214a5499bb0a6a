"""Figures that both the rules and the summary of a run take from a trace."""

import math
from collections.abc import Iterable

from ampdoctor.model.tensors import HALF_DTYPES, GradientError, Op, Replay
from ampdoctor.model.trace import Trace
from ampdoctor.rulekit.rule import MissingFacts

FP16_MAX = 65504.0
_MATRIX_OPS = ("mm", "convolution", "linear", "scaled_dot_product", "gemm", "rnn", "addmv")


def is_matrix_op(op: Op) -> bool:
    return any(part in op.name for part in _MATRIX_OPS)


def computed_in(trace: Trace) -> set[str]:
    """The dtypes that the model's matrix products came out in."""
    return {op.outputs[0] for op in trace.ops if op.phase == "forward" and op.outputs and is_matrix_op(op)}


def used_half(trace: Trace) -> bool:
    return any(dtype in HALF_DTYPES for op in trace.ops for dtype in op.outputs)


def largest_fp16_activation(trace: Trace) -> Op | None:
    held = [op for op in trace.ops if op.phase == "forward" and op.outputs[:1] == ("float16",) and op.largest]
    # The loss times the loss scale is no activation.
    scaling = {call.site for call in trace.calls if call.kind == "scale"}
    return max((op for op in held if op.module or op.site not in scaling), key=lambda op: op.largest or 0, default=None)


def relative_error(gradients: Iterable[GradientError]) -> float:
    pairs = [(each.error_norm, each.reference_norm) for each in gradients]
    reference = math.hypot(*(norm for _, norm in pairs))
    return math.hypot(*(error for error, _ in pairs)) / reference if reference else 0.0


def compared_passes(trace: Trace) -> list[Replay]:
    """Raises MissingFacts where a run in 16 bits has no comparison with fp32."""
    compared = [replay for replay in trace.replays if replay.gradients]
    if compared or (trace.progress.backwards and trace.ops and not used_half(trace)):
        return compared
    if abandoned := next((replay.abandoned for replay in trace.replays if replay.abandoned), None):
        raise MissingFacts(f"no fp32 replay: {abandoned}")
    raise MissingFacts("no backward pass with finite gradients was replayed in fp32")
