"""Data reaches the model as float64.

## What goes wrong

NumPy and pandas default to float64, which torch calls `Double`, and tensors made from them keep it. Autocast never
casts float64, so the first layer or the loss meets two dtypes.

## How to fix it

Convert the data where it becomes a tensor: `torch.tensor(values, dtype=torch.float32)`, or `.float()`.
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit import messages
from ampdoctor.rulekit.rule import Harmful, Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="float64-input",
    severity=Severity.ERROR,
    page=__doc__,
    hides=("forward-dtype-mismatch", "loss-target-dtype-mismatch"),
    avoid=(
        Harmful(
            "calling `model.double()`. It doubles the memory, is slow on a GPU and turns autocast off.",
            sign=r"model\.double\(\)",
        ),
    ),
)

NO_FLOAT64_ON_MPS = ("Cannot convert a MPS Tensor to float64",)


def convert_data() -> Fix:
    return Fix(
        "convert the data to float32",
        'Call `.float()` on the inputs and targets, or build them with `dtype=torch.float32` or `.astype("float32")`.',
    )


@rule.in_paste(error=messages.OPERANDS_DIFFER + messages.FOUND_DTYPE + NO_FLOAT64_ON_MPS)
def _(failure: Failure, hit: Hit) -> Finding | None:
    if hit.wording not in NO_FLOAT64_ON_MPS and not (hit.mixes_floats and "float64" in hit.dtypes):
        return None
    return Finding(
        "a float64 tensor, probably made from NumPy or pandas data, reaches the model or the loss",
        fixes=(convert_data(),),
    )
