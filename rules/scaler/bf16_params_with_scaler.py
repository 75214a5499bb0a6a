"""A trainable parameter is stored in bf16, and GradScaler has no CUDA kernel for bf16 gradients.

## What goes wrong

Loss scaling belongs to fp16. With a bf16 checkpoint and `fp16=True`, or with adapters that were cast to bf16, the
scaler meets bf16 gradients and its unscaling kernel is `not implemented for 'BFloat16'`. The CPU kernel accepts them,
so the same script can pass on a CPU.

## How to fix it

Train in bf16 with no scaler, or keep the trainable parameters in fp32.

## Sources

- https://github.com/pytorch/pytorch/issues/127176
- https://github.com/huggingface/trl/issues/4901
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.model.setup import Setup
from ampdoctor.rulekit import remedies
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="bf16-params-with-scaler",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=("reinstalling CUDA or torch. The installation is not at fault.", remedies.HALVE_THE_MODEL),
)

ERRORS = (
    "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'",
    "non_finite_check_and_unscale ... not implemented for 'BFloat16'",
)


def fixes(setup: Setup) -> tuple[Fix, ...]:
    return *remedies.bf16_if_supported(setup), *remedies.fp32_master_weights(setup)


@rule.in_paste(error=ERRORS)
def _(failure: Failure, hit: Hit) -> Finding:
    return Finding(
        "some trainable parameters are bf16, and fp16's GradScaler cannot unscale bf16 gradients",
        fixes=fixes(failure.setup),
    )
