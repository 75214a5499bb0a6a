"""What `import ampdoctor` offers."""

from ampdoctor.api.calls import check, explain
from ampdoctor.api.ipython import load_ipython_extension, unload_ipython_extension
from ampdoctor.api.results import CheckReport, ExplainReport, Finding, Fix, Location, PrecisionError
from ampdoctor.api.watching import Watch, watch
from ampdoctor.model.errors import InputError

__all__ = [
    "CheckReport", "ExplainReport", "Finding", "Fix", "InputError", "Location", "PrecisionError", "Watch", "check",
    "explain", "load_ipython_extension", "unload_ipython_extension", "watch",
]  # fmt: skip
