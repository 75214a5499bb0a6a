"""The gradients are non-finite at any loss scale, so every step is skipped.

## What goes wrong

A scaler halves its scale whenever gradients overflow. If they are NaN or inf for another reason (overflow in the
forward pass, divergence, bad data), no scale helps: it falls to about 1 and nothing trains. DeepSpeed and fairseq stop
there. torch's GradScaler prints nothing and goes on.

## How to fix it

Train in bf16 if the GPU has it. Otherwise find the first layer or batch that is not finite.

## Sources

- https://github.com/facebookresearch/fairseq/issues/1529
- https://github.com/NVIDIA/apex/issues/834
"""

from ampdoctor.model.explanation import Lead
from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.model.setup import Setup
from ampdoctor.rulekit import clues, losses, messages, remedies
from ampdoctor.rulekit.rule import Harmful, Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="loss-scale-collapse",
    severity=Severity.ERROR,
    page=__doc__,
    hides=("nonfinite-loss", "scaler-calibrating"),
    avoid=(
        Harmful(
            "lowering `min_loss_scale`, or switching the exception off. The run goes on and learns nothing.",
            sign=r"min.loss.scale\W{1,4}(?:0\.|1e-)|raise_error_at_min_scale\W{1,4}false",
        ),
    ),
)

TELL = "the loss scale keeps falling while the loss itself stays finite"


def fixes(setup: Setup) -> tuple[Fix, ...]:
    return *remedies.bf16_if_supported(setup), remedies.find_first_nonfinite(setup), remedies.train_in_fp32(setup)


@rule.in_paste(error=messages.SCALE_AT_MINIMUM)
def _(failure: Failure, hit: Hit) -> Lead:
    message = "the fp16 gradients overflow at every loss scale, down to the minimum"
    return Lead(Finding(message, fixes=fixes(failure.setup)), tell=TELL)


@rule.in_log
def _(failure: Failure) -> Lead | None:
    log = failure.log
    if losses.scale_collapsed(log):
        message = f"the loss scale fell to {log.loss_scale[-1]:g}, and the gradients still overflow"
    elif losses.gradients_stay_nonfinite(log) and clues.uses_scaler(failure) and not losses.loss_symptom(failure):
        message = "the gradient norm stays non-finite, so the scaler skips every step"
    else:
        return None
    return Lead(Finding(message, fixes=fixes(failure.setup)), tell=TELL)
