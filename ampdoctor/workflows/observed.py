"""Sums up what a run measured."""

from ampdoctor.model.job import Run
from ampdoctor.model.report import Observed
from ampdoctor.model.trace import Trace
from ampdoctor.rulekit.measures import computed_in, largest_fp16_activation, relative_error
from ampdoctor.rulekit.phrases import short_dtype


def observe(run: Run) -> Observed:
    trace, moved = run.trace, run.moved
    trainable = [parameter for parameter in trace.parameters if parameter.trainable]
    largest = largest_fp16_activation(trace)
    errors = [relative_error(replay.gradients) for replay in trace.replays if replay.gradients]
    asked = trace.setup.precision
    return Observed(
        precision_asked=short_dtype(asked) if asked else "none",
        precision_used=_precision_used(trace),
        trainable_tensors=len(trainable),
        moved_tensors=sum(parameter.name in moved for parameter in trainable),
        largest_fp16=largest.largest if largest else None,
        gradient_error=max(errors, default=None),
    )


def _precision_used(trace: Trace) -> str:
    scaler = " with GradScaler" if trace.scaler else ""
    if trace.autocast:
        return f"{short_dtype(trace.autocast.dtype)} autocast{scaler}"
    dtypes = computed_in(trace) or {each.dtype for each in trace.parameters if "float" in each.dtype}
    return " and ".join(sorted(map(short_dtype, dtypes))) + scaler if dtypes else ""
