"""DeepSpeed ZeRO-3 is given parameters of two dtypes.

## What goes wrong

ZeRO-3 gathers parameters through buffers of one dtype. peft makes adapters fp32 on a 16-bit base, which older DeepSpeed
refused at start-up and which 0.19.2 failed to gather after the first step.

## How to fix it

Upgrade DeepSpeed, or keep the adapters in the base model's dtype with `autocast_adapter_dtype=False`. ZeRO-2 does not
gather parameters.

## Sources

- https://github.com/deepspeedai/DeepSpeed/pull/8073
- https://github.com/huggingface/peft/issues/119
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import clues, messages, remedies
from ampdoctor.rulekit.rule import Harmful, Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="zero3-mixed-dtypes",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=(
        Harmful(
            "wrapping the loop in `torch.autocast`. It changes no parameter's dtype, "
            "and makes the forward pass use stale weights.",
            sign=remedies.AUTOCAST_ROUND_TRAINING.sign,
        ),
    ),
)

AT_START_UP = ("is enabled but the following parameters have dtype that is not",)


def fixes() -> tuple[Fix, ...]:
    return (
        Fix(
            "upgrade DeepSpeed",
            "Run `pip install -U deepspeed`. Current releases accept fp32 adapters on a 16-bit base.",
        ),
        Fix(
            "give every parameter the same dtype",
            "Pass `autocast_adapter_dtype=False` to `get_peft_model`, or cast an unquantized model with "
            "`model.to(dtype)` after adding the adapters.",
        ),
        Fix("use ZeRO-2", 'Set `"stage": 2` under `zero_optimization`, if the model fits on one GPU.'),
    )


@rule.in_paste(error=AT_START_UP + messages.ALL_GATHER)
def _(failure: Failure, hit: Hit) -> Finding | None:
    frames = hit.error.frames
    # Any all-gather can raise this one.
    if (
        hit.wording in messages.ALL_GATHER
        and frames
        and not (clues.passes_through(frames, "deepspeed") or clues.shows(failure, r"deepspeed|zero.?3"))
    ):
        return None
    return Finding("ZeRO-3 gets parameters of two dtypes, usually fp32 adapters on a 16-bit model", fixes=fixes())
