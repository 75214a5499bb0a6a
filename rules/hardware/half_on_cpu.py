"""An fp16 model runs on the CPU, where this torch has no fp16 kernel for it.

## What goes wrong

Older torch lacks CPU fp16 kernels for layer norm, matrix products and much else. The model is usually on the CPU by
accident: CUDA is not visible, or it was never moved.

## How to fix it

Get the model onto the GPU. To stay on the CPU, use fp32 or bf16.

## Sources

- https://github.com/pytorch/pytorch/issues/52291
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.model.setup import Setup
from ampdoctor.rulekit import clues, messages, remedies
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="half-on-cpu",
    severity=Severity.ERROR,
    page=__doc__,
    hides=("missing-half-kernel", "fp16-unsupported-device"),
    avoid=("adding `--no-half` from other threads. It is a flag of one web UI, not of torch.",),
)


def fixes(setup: Setup) -> tuple[Fix, ...]:
    return (
        Fix("move the model to the GPU", 'Call `model.to("cuda")`, or pass `device_map={"": 0}` to `from_pretrained`.'),
        remedies.repair_cuda(),
        Fix("on the CPU, use fp32 or bfloat16", f"Call `model.float()`, or pass {remedies.load_as(setup, 'float32')}."),
    )


@rule.in_paste(error=messages.NO_KERNEL)
def _(failure: Failure, hit: Hit) -> Finding | None:
    name = messages.kernel_name(hit)
    if hit.dtypes != ("float16",) or not (messages.is_cpu_kernel(name) or clues.cuda_is_missing(failure)):
        return None
    return Finding(
        f"an fp16 model is running on the CPU, where `{name}` has no fp16 kernel", fixes=fixes(failure.setup)
    )
