"""Finds the line of DeepSpeed's or accelerate's config file that chooses a precision."""

import re

from ampdoctor.model.site import Site
from ampdoctor.model.trace import Trace
from ampdoctor.rulekit.phrases import short_dtype


def of_precision(trace: Trace) -> Site | None:
    """None where the script itself makes the choice."""
    request, dtype = trace.request, trace.setup.precision
    if request is None or dtype is None:
        return None
    if request.precision and request.framework != "deepspeed" and not request.settings.get("from_launcher"):
        return None
    return of_launcher(trace, dtype) or of_deepspeed(trace, short_dtype(dtype))


def of_deepspeed(trace: Trace, section: str) -> Site | None:
    """The `enabled` key of the section `fp16` or `bf16`."""
    request = trace.request_to("deepspeed")
    path = request.settings.get("config") if request else None
    return _end_of_match(trace, path, rf'"{section}"\s*:\s*\{{[^}}]*?"enabled"')


def of_launcher(trace: Trace, dtype: str) -> Site | None:
    request = trace.request_to("accelerate")
    path = request.settings.get("config") if request else None
    return _end_of_match(trace, path, rf"""(?m)^[^#\n]*mixed_precision"?\s*:\s*["']?{short_dtype(dtype)}""")


def _end_of_match(trace: Trace, path: object, pattern: str) -> Site | None:
    text = trace.sources.get(str(path), "")
    found = re.search(pattern, text)
    return Site(path=str(path), line=text.count("\n", 0, found.end()) + 1) if found else None
