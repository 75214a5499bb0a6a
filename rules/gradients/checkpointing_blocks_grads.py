"""Reentrant checkpointing cuts the graph, because no input of the block requires a gradient.

## What goes wrong

With frozen embeddings, as in LoRA, a reentrant checkpoint sees no input that requires a gradient and records nothing.
Backward then raises `element 0 of tensors does not require grad`, or, if a later layer still trains, the adapters
silently get no gradient. It often appears when 8-bit loading is dropped, since its preparation step hid it.

## How to fix it

Use `use_reentrant=False`, or call `model.enable_input_require_grads()`.

## Sources

- https://github.com/huggingface/peft/issues/137
- https://github.com/huggingface/peft/issues/1142
"""

from ampdoctor.model.explanation import Fit, Lead
from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.model.setup import Setup
from ampdoctor.rulekit import clues, losses, messages, remedies
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit, find

rule = Rule(
    name="checkpointing-blocks-grads",
    severity=Severity.ERROR,
    page=__doc__,
    hides=("nothing-trainable", "optimizer-without-grads", "autocast-spans-steps"),
    avoid=(remedies.FORCE_LOSS_GRADIENT,),
)

WARNINGS = ("None of the inputs have requires_grad=True",)
MESSAGE = "gradient checkpointing gets no input that requires a gradient, so nothing inside it trains"
TELL = 'checkpointing is on, and "None of the inputs have requires_grad=True" is printed earlier'


def non_reentrant(setup: Setup) -> Fix:
    in_trainer = '`gradient_checkpointing_kwargs={"use_reentrant": False}` in the training arguments'
    return Fix(
        "use non-reentrant checkpointing",
        "Pass `use_reentrant=False` to `checkpoint`"
        + ("." if setup.framework == "loop" else f"; with Trainer, set {in_trainer}."),
    )


def fixes(setup: Setup) -> tuple[Fix, ...]:
    return non_reentrant(setup), remedies.enable_input_gradients()


@rule.in_paste(error=messages.NO_GRAD_FN + messages.NO_INF_CHECKS)
def _(failure: Failure, hit: Hit) -> Lead | None:
    if find(failure, WARNINGS):
        fit = Fit.POSSIBLE if clues.has_no_trainable_parameters(failure) else Fit.CLEAR
    elif hit.wording in messages.NO_INF_CHECKS or clues.detaches_the_loss(failure):
        return None
    elif clues.mentions(failure, "checkpointing=False") and not clues.mentions(failure, "checkpointing=True"):
        fit = Fit.REMOTE
    elif clues.mentions(failure, "checkpointing", "use_reentrant", "utils.checkpoint"):
        fit = Fit.PROBABLE
    elif failure.setup.adapters or failure.setup.framework in ("trainer", "trl") or not hit.error.frames:
        fit = Fit.PLAUSIBLE
    else:
        fit = Fit.REMOTE
    return Lead(Finding(MESSAGE, fixes=fixes(failure.setup)), fit, TELL)


@rule.in_paste(warning=WARNINGS)
def _(failure: Failure, hit: Hit) -> Lead:
    log = failure.log
    stalled = losses.gradients_are_zero(log) or losses.loss_is_constant(log)
    has_reference_pass = clues.learns_from_rewards(failure) or clues.shows(
        failure, r"dpo\b|dpo_?trainer|rewards/|no_grad|reference"
    )
    if has_reference_pass and not stalled:
        ignore = Fix(
            "nothing, if the gradient norm is above zero",
            "In a `no_grad` pass the warning is harmless, and safe to ignore.",
        )
        message = "this warning probably comes from a reference or generation pass, which needs no gradients"
        return Lead(Finding(message, fixes=(ignore, *fixes(failure.setup)), severity=Severity.NOTE))
    finding = Finding(
        MESSAGE,
        evidence=()
        if stalled
        else ("the warning is harmless if it comes only from evaluation or another `no_grad` pass",),
        fixes=fixes(failure.setup),
        severity=Severity.ERROR if stalled else Severity.WARNING,
    )
    return Lead(finding, Fit.PROBABLE, TELL)
