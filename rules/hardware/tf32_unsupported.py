"""TF32 is asked for on a machine that does not have it.

## What goes wrong

`tf32=True` needs an Ampere or newer GPU. A newer card gives the same error when CUDA failed to start, and then a
`CUDA initialization` warning comes first.

## How to fix it

Set `tf32=False`. If the GPU should have TF32, repair the driver.

## Sources

- https://github.com/gensyn-ai/rl-swarm/issues/148
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import clues, remedies
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="tf32-unsupported",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=("only changing the flag when no GPU is visible. The run then crawls on the CPU.",),
)

ERRORS = ("tf32 requires Ampere or a newer GPU arch",)


def switch_off() -> Fix:
    return Fix("switch TF32 off", "Set `tf32=False`, or remove `--tf32`. It only affects speed.")


@rule.in_paste(error=ERRORS)
def _(failure: Failure, hit: Hit) -> Finding:
    if clues.cuda_is_missing(failure) or (failure.setup.capability and not failure.setup.lacks_bf16):
        return Finding("TF32 is on, but torch sees no working GPU", fixes=(remedies.repair_cuda(), switch_off()))
    return Finding("TF32 is on, but it needs an Ampere or newer GPU", fixes=(switch_off(), remedies.repair_cuda()))
