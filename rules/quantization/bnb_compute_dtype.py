"""4-bit layers compute in fp32, which is slow but correct.

## What goes wrong

`bnb_4bit_compute_dtype` defaults to fp32, so each layer casts its 16-bit input up. Results are right; it only costs
time.

## How to fix it

Set `bnb_4bit_compute_dtype` to the 16-bit dtype that you train in.

## Sources

- https://github.com/bitsandbytes-foundation/bitsandbytes/pull/2077
"""

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Severity
from ampdoctor.rulekit.rule import Harmful, Rule
from ampdoctor.rulekit.wordings import Hit

rule = Rule(
    name="bnb-compute-dtype",
    severity=Severity.NOTE,
    page=__doc__,
    avoid=(
        Harmful(
            "writing `bnb_4bit_compute_type`, as an old warning spells it. That name is ignored.",
            sign=r"bnb_4bit_compute_type\s?=\s?torch\.b?float16",
        ),
    ),
)

WARNINGS = ("Input type into Linear4bit is {}, but bnb_4bit_compute",)


def set_compute_dtype(dtype: str) -> Fix:
    return Fix(
        "compute in 16 bits",
        f"Set `bnb_4bit_compute_dtype=torch.{dtype}` in `BitsAndBytesConfig`. Leaving it is harmless, but slower.",
    )


@rule.in_paste(warning=WARNINGS)
def _(failure: Failure, hit: Hit) -> Finding:
    return Finding(
        "the 4-bit layers compute in fp32, which is slow but correct", fixes=(set_compute_dtype(hit.dtypes[0]),)
    )
