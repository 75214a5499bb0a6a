"""Binary cross-entropy on probabilities is refused under CUDA autocast.

## What goes wrong

The gradient of `BCELoss` can be too large for fp16, so autocast raises an error in place of running it. CPU autocast
does not, so the script may pass on a CPU.

## How to fix it

Remove the final sigmoid and use `BCEWithLogitsLoss`. If the input must be a probability, compute that one loss in fp32
with autocast off.

## Sources

- https://github.com/Megvii-BaseDetection/YOLOX/issues/336
- https://github.com/graphnet-team/graphnet/issues/846
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import remedies
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="bce-under-autocast",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=("changing the loss but keeping the sigmoid. It is then applied twice, and the model learns poorly.",),
)

ERRORS = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast",
    "are unsafe to autocast",
)


def use_logits() -> Fix:
    return Fix(
        "compute the loss from logits",
        "Remove the final sigmoid, and use `nn.BCEWithLogitsLoss` or `F.binary_cross_entropy_with_logits`. Apply the "
        "sigmoid only where you need probabilities.",
    )


@rule.in_paste(error=ERRORS)
def _(failure: Failure, hit: Hit) -> Finding:
    return Finding(
        "autocast refuses binary cross-entropy on probabilities",
        fixes=(use_logits(), remedies.compute_in_fp32("the loss")),
    )
