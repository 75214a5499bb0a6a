"""A constant, usually a mask value, does not fit in a 16-bit tensor.

## What goes wrong

fp16 ends at 65504, so `masked_fill(mask, -1e9)` raises. So does `torch.finfo(torch.float32).min` on a bf16 tensor, or
any `finfo` that was taken from another tensor's dtype.

## How to fix it

Take the value from the tensor that is being filled: `torch.finfo(scores.dtype).min`.

## Sources

- https://github.com/NVIDIA/apex/issues/1052
- https://github.com/unit8co/darts/pull/3087
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import messages
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import HALF, Hit

rule = Rule(
    name="half-constant-overflow",
    severity=Severity.ERROR,
    page=__doc__,
    hides=("nonfinite-loss",),
    avoid=("using `-inf` where a whole row can be masked. Its softmax is NaN.",),
)

ERRORS = ("value cannot be converted to type {} without overflow", "value cannot be converted to type {}")


def use_finfo() -> Fix:
    return Fix(
        "take the constant from the tensor's own dtype",
        "Use `torch.finfo(scores.dtype).min`, where `scores` is the tensor being filled, not a value like -1e9.",
    )


@rule.in_paste(error=ERRORS)
def _(failure: Failure, hit: Hit) -> Finding | None:
    if hit.dtypes[0] not in HALF:
        return None
    return Finding(f"a constant is too large for {messages.short(hit.dtypes[0])}", fixes=(use_finfo(),))
