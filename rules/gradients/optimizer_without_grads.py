"""None of the optimizer's parameters has a gradient when it steps.

## What goes wrong

The scaler finds nothing to check and raises `No inf checks were recorded`. The optimizer may have been built before the
model was moved, wrapped or given adapters; its parameters may be frozen or unused; or the loss may have been rebuilt
as a new tensor. Without a scaler the same fault is silent.

## How to fix it

Build the optimizer last, from the parameters that get gradients.

## Sources

- https://github.com/huggingface/accelerate/issues/328
- https://github.com/open-mmlab/mmsegmentation/issues/3230
"""

from ampdoctor.model.explanation import Fit, Lead
from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import messages
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="optimizer-without-grads",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=("turning AMP off, or removing `zero_grad()`. The assertion goes away, and the model still does not learn.",),
)

UPDATE_WITHOUT_STEP = ("No inf checks were recorded prior to update",)


def build_optimizer_last() -> Fix:
    return Fix(
        "build the optimizer after the model is final",
        "Move, wrap and add adapters before creating it, and give it the same parameters that the loss uses: "
        "`[p for p in model.parameters() if p.requires_grad]`.",
    )


@rule.in_paste(error=UPDATE_WITHOUT_STEP)
def _(failure: Failure, hit: Hit) -> Finding:
    fix = Fix(
        "call `scaler.update()` only after `scaler.step(optimizer)`",
        "Use `scaler.step` in place of `optimizer.step`, and with gradient accumulation keep both under one condition.",
    )
    return Finding(
        "`scaler.update()` runs although the scaler has checked no gradient", fixes=(fix, build_optimizer_last())
    )


@rule.in_paste(error=(*messages.NO_INF_CHECKS, "No inf checks were recorded"))
def _(failure: Failure, hit: Hit) -> Lead:
    reconnect = Fix(
        "find out why they get no gradient",
        "Look for frozen adapters (`is_trainable=True`), an unused branch, and a loss that was detached or rebuilt "
        "with `torch.tensor(...)`.",
    )
    finding = Finding("no parameter of this optimizer has a gradient", fixes=(build_optimizer_last(), reconnect))
    return Lead(finding, Fit.PROBABLE, "the model has trainable parameters, but the optimizer holds other ones")
