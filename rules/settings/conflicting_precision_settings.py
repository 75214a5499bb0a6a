"""Precision is set in more than one place, and the settings disagree.

## What goes wrong

The training arguments, accelerate's config and DeepSpeed's JSON can each choose a precision. TRL's default of bf16
counts as a choice too. DeepSpeed's mismatch error is about precision only if it lists an `fp16` or `bf16` key.

## How to fix it

Choose one precision with one flag, and set `"enabled": "auto"` for both `fp16` and `bf16` in the DeepSpeed config.

## Sources

- https://github.com/shibing624/MedicalGPT/issues/288
- https://github.com/shibing624/MedicalGPT/issues/191
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ampdoctor.model.failure import Failure
from ampdoctor.model.finding import Finding, Fix, Label, Severity
from ampdoctor.rulekit import (
    edits,
    labels,
    seen,
)
from ampdoctor.rulekit.rule import Harmful, Rule
from ampdoctor.rulekit.wordings import Hit, find, match

if TYPE_CHECKING:
    from ampdoctor.model.trace import Trace

rule = Rule(
    name="conflicting-precision-settings",
    severity=Severity.ERROR,
    page=__doc__,
    avoid=(
        Harmful(
            'quoting `"true"` or `"false"` in the JSON. They are then strings, not booleans.',
            sign=r"enabled\"\s?:\s?\"(?:true|false)",
        ),
    ),
)

DEEPSPEED_MISMATCH = ("DeepSpeed config values that mismatch TrainingArguments values",)
PRECISION_KEYS = ("ds fp16.enabled=", "ds bf16.enabled=", "ds amp.enabled=")
WITH_DEEPSPEED = (
    *PRECISION_KEYS,
    "arg cannot be set to ... is set in the DeepSpeed config file",
    "bfloat16 and fp16 modes cannot be simultaneously enabled",
)
BOTH_FLAGS = (
    "At most one of fp16 and bf16 can be True",
    "Model is in {} precision but you want to use {} precision",
)


def one_flag() -> Fix:
    return Fix(
        "ask for only one precision",
        "Set `fp16=True, bf16=False`, or `bf16=True, fp16=False`, and look for the other in config files and on the "
        "command line (`--fp16`, `--bf16`, `--mixed_precision`).",
    )


def defer_to_flag() -> Fix:
    return Fix(
        "let the DeepSpeed config follow the flag",
        'Write `"fp16": {"enabled": "auto"}` and `"bf16": {"enabled": "auto"}` in the JSON.',
    )


@rule.in_paste(error=DEEPSPEED_MISMATCH + WITH_DEEPSPEED)
def _(failure: Failure, hit: Hit) -> Finding | None:
    if hit.wording in DEEPSPEED_MISMATCH and not (match(hit.error, PRECISION_KEYS) or find(failure, PRECISION_KEYS)):
        return None
    return Finding(
        "the DeepSpeed config and the other settings ask for different precisions",
        evidence=("TRL turns bf16 on unless `fp16` is set",) if failure.setup.framework == "trl" else (),
        fixes=(defer_to_flag(), one_flag()),
    )


@rule.in_paste(error=BOTH_FLAGS)
def _(failure: Failure, hit: Hit) -> Finding:
    return Finding("both fp16 and bf16 are asked for", fixes=(one_flag(),))


@rule.in_trace
def _(trace: Trace) -> Iterator[Finding]:
    site = trace.request.site if trace.request else None
    if seen.crash(trace, BOTH_FLAGS):
        dropped = "bf16" if trace.setup.lacks_bf16 else "fp16"
        yield Finding(
            "both fp16 and bf16 are asked for",
            labels=(Label(site, "fp16 is on", "fp16"), Label(site, "and so is bf16", "bf16")),
            fixes=(edits.edited(one_flag(), edits.set_argument(site, dropped, "False")),),
            explains_crash=True,
        )
    elif seen.crash(trace, WITH_DEEPSPEED):
        yield Finding(
            "the DeepSpeed config and the other settings ask for different precisions",
            labels=labels.one_for_each_line(labels.mode(trace), labels.failure(trace)),
            evidence=(labels.error_text(trace),),
            fixes=(defer_to_flag(), one_flag()),
            explains_crash=True,
        )
