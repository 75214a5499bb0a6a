"""One FSDP unit holds parameters of two dtypes.

## What goes wrong

FSDP flattens each unit into one tensor. fp32 adapters or norms next to bf16 weights cannot share it, and neither can
4-bit weights that are stored as `uint8`.

## How to fix it

Give each unit one dtype, or wrap the adapters as units of their own. For QLoRA, set `bnb_4bit_quant_storage` to the
model's dtype.

## Sources

- https://github.com/huggingface/trl/issues/1723
- https://github.com/axolotl-ai-cloud/axolotl/issues/1494
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import clues, messages, remedies
from ampdoctor.rulekit.rule import Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="fsdp-mixed-dtypes",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=("switching bf16 off. The same error comes back with other dtypes.",),
)

MIXED = (
    "Must flatten tensors with uniform dtype but got {} and {}",
    "Must flatten tensors with uniform dtype",
    "FSDP expects uniform original parameter dtype",
    "FSDP reduce-scatter expects uniform gradient dtype",
    "`FlatParameter` requires uniform dtype",
)
INTEGER = ("Cannot flatten integer dtype tensors", "Integer parameters are unsupported")


def one_dtype() -> Fix:
    return Fix(
        "give each unit one dtype",
        "Pass `autocast_adapter_dtype=False` to `get_peft_model`, and cast any upcast norms or new layers to the same "
        "dtype as the model before FSDP wraps it.",
    )


def wrap_adapters_apart() -> Fix:
    return Fix(
        "wrap the adapters separately", "Use `peft.utils.other.fsdp_auto_wrap_policy(model)` as the wrap policy."
    )


@rule.in_paste(error=MIXED + INTEGER + messages.ALL_GATHER)
def _(failure: Failure, hit: Hit) -> Finding | None:
    if hit.wording in messages.ALL_GATHER and not clues.passes_through(hit.error.frames, "/fsdp/"):
        return None
    storage = remedies.float_quant_storage(failure.setup)
    if hit.wording in INTEGER or "integer" in hit.dtypes:
        return Finding(
            "FSDP cannot flatten quantized weights that are stored as integers", fixes=(storage, one_dtype())
        )
    fixes = [one_dtype(), wrap_adapters_apart()]
    fixes.insert(0 if failure.setup.quantization else len(fixes), storage)
    return Finding(f"one FSDP unit holds parameters of {messages.named_dtypes(hit)}", fixes=tuple(fixes))
