"""From pasted text to an explanation."""

import re
import shlex
from dataclasses import replace

from ampdoctor.model.explanation import Explanation
from ampdoctor.model.failure import Failure, in_library
from ampdoctor.pastes.parse import parse
from ampdoctor.rulekit.paste_evaluation import diagnose
from ampdoctor.rulekit.registry import all_rules

# What an error that no rule claims is about, by its wording. The first that fits wins.
_OTHER_KINDS = (
    ("the GPU or the host ran out of memory", r"out of memory|outofmemory|oom.kill|^killed|alloc_failed"),
    ("it is about communication between processes", r"nccl|watchdog|gloo|distbackend|distnetwork"),
    ("it is about devices", r"same device|input type \(.{0,40}\) and weight type|device type"),
    ("it is about shapes", r"shape|size mismatch|must match the size|sizes of tensors|batch_size"),
    (
        "it is about an integer type, as of labels or indices",
        r"(?:type|found|got|and|for|!=) '?(?:long|int)\b(?!')|'(?:long|int)'|nll_loss",
    ),
    ("an index or a label is probably out of range", r"device-side assert|out of (?:range|bounds)|` failed"),
    ("the loss is detached from the model, or computed under `no_grad`", r"does not require grad"),
    ("it is about the installation", r"importerror|modulenotfounderror"),
)
_ABOUT_PRECISION = r"float16|\bb?fp?16|\bhalf\b|autocast|gradscaler|\bnan\b"


def explain(paste: str) -> Explanation:
    failure = parse(paste)
    explanation = diagnose(failure, all_rules())
    if not explanation.findings:
        return replace(explanation, remark=_why_no_cause(failure))
    return replace(explanation, next_command=_check_command(failure) if explanation.candidates else "")


def _why_no_cause(failure: Failure) -> str:
    if failure.errors:
        said = " ".join(" ".join(str(error).split()) for error in failure.errors).lower()
        if kind := next((kind for kind, pattern in _OTHER_KINDS if re.search(pattern, said)), None):
            return f"This is not a precision problem: {kind}."
        if re.search(_ABOUT_PRECISION, said):
            return (
                "This is not a precision problem that ampdoctor knows, though its wording suggests one. "
                f"`{_check_command(failure)}` looks at the run itself."
            )
        return "This is not a precision problem, as far as the text shows."
    if failure.launcher_error:
        return (
            "The paste holds only the launcher's report that a process failed. The real error is further up in the "
            "log; with exit code -9, the host probably ran out of memory."
        )
    if failure.loose_frames:
        return "The traceback stops before its error. Paste it again, with its last lines."
    if failure.log.loss:
        return "No precision problem shows in this log: it holds no error, and no sign of a NaN loss."
    return f"No error, known warning or loss log was found. `{_check_command(failure)}` looks at the run itself."


def _check_command(failure: Failure) -> str:
    frames = [*(frame for error in failure.errors for frame in error.frames), *failure.loose_frames]
    paths = (frame.path for frame in frames if frame.function == "<module>" and not in_library(frame.path))
    script = next((path for path in paths if path.endswith(".py") and "ipykernel" not in path), "YOUR_SCRIPT.py")
    name = script.replace("\\", "/").rpartition("/")[2]
    return f"ampdoctor check {shlex.quote(name)}"
