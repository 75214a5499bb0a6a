"""An activation passes 65504, the largest fp16 value, and the loss becomes NaN or inf.

## What goes wrong

Models that were pretrained in bf16, such as the T5 family, often have activations that fp16 cannot hold. So does the
original SDXL VAE, and so do large sums of squares. The unscaled loss itself is not finite, and the same run is fine in
fp32 or bf16.

## How to fix it

Train in bf16 if the GPU has it. Otherwise keep the module that overflows in fp32, or train in fp32.

## Sources

- https://github.com/huggingface/transformers/issues/11461
- https://github.com/kohya-ss/sd-scripts/issues/653
"""

from math import isfinite

from ampdoctor.model.explanation import Fit, Lead
from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.model.setup import Setup
from ampdoctor.rulekit import clues, losses, remedies
from ampdoctor.rulekit.rule import Harmful, Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="fp16-forward-overflow",
    severity=Severity.ERROR,
    page=__doc__,
    hides=("nonfinite-loss", "loss-scale-collapse", "scaler-calibrating"),
    avoid=(
        "tuning the loss scale or the clipping. Neither touches the forward pass.",
        Harmful("`nan_to_num`. It hides the overflow and trains on wrong values.", sign=r"nan_to_num"),
    ),
)

IN_A_VAE = (
    "NaN detected in latents",
    "NaN found in latents",
    "A tensor with all NaNs was produced in VAE",
    "A tensor with NaNs was produced in VAE",
)
PRETRAINED_IN_BF16 = (
    r"(?<![a-z0-9])(?:u?m|by|long|code)?t5(?![0-9])|flan|mdeberta|falcon.?h1|gemma|\bul2|pegasus|\bmt0|sdxl"
    r"|pretrained in bf"
)
FINE_OTHERWISE = (
    r"(?:fine|works|normal\w*|ok) (?:in|with|under|on|using) `?(?:bf16|bfloat16|fp32|float32)"
    r"|(?:bf16|fp32)[^.\n]{0,40}(?:fine|works|normal)"
)
TELL = "the run uses fp16, and the same batch is finite in bf16 or fp32"


def fixes(setup: Setup) -> tuple[Fix, ...]:
    return (
        *remedies.bf16_if_supported(setup),
        remedies.train_in_fp32(setup),
        remedies.compute_in_fp32("the module that overflows"),
    )


@rule.in_paste(error=IN_A_VAE)
def _(failure: Failure, hit: Hit) -> Finding:
    return Finding(
        "the VAE overflows in fp16",
        fixes=(
            Fix("run the VAE in fp32", "Pass `--no_half_vae`, or call `vae.to(torch.float32)`."),
            Fix("use a VAE that was rescaled for fp16", "For SDXL, that is `sdxl-vae-fp16-fix`."),
        ),
        avoid=("deleting or re-encoding the image that it names. The image is not at fault.",),
    )


@rule.in_log
def _(failure: Failure) -> Lead | None:
    symptom = losses.loss_symptom(failure)
    if not symptom or failure.setup.precision == "bfloat16":
        return None
    prone = clues.shows(failure, PRETRAINED_IN_BF16)
    from_the_start = bool(failure.log.loss) and not isfinite(failure.log.loss[0])
    suspect = prone or from_the_start or clues.shows(failure, FINE_OTHERWISE)
    fit = Fit.PROBABLE if suspect and clues.uses_fp16(failure) else Fit.POSSIBLE
    finding = Finding(
        f"{symptom}, probably because activations overflow fp16",
        evidence=("the paste names a model that is known to overflow in fp16",) if prone else (),
        fixes=(*fixes(failure.setup), remedies.find_first_nonfinite(failure.setup)),
    )
    return Lead(finding, fit, TELL)
