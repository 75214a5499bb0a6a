"""`%load_ext ampdoctor`: explains a precision error under the cell that raised it."""

import sys
import traceback
from typing import Any

from ampdoctor.api.calls import explain
from ampdoctor.api.results import PrecisionError

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "trl", "deepspeed")


def load_ipython_extension(shell: Any) -> None:
    shell.events.register("post_run_cell", _explain_cell)


def unload_ipython_extension(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _explain_cell)


def _explain_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if not isinstance(error, Exception) or isinstance(error, PrecisionError):
        return
    report = explain(
        "\n".join([*_about_this_kernel(), result.info.raw_cell, "".join(traceback.format_exception(error))])
    )
    if any(finding.severity == "error" for finding in report.findings):
        print(f"ampdoctor: {report}", end="")


def _about_this_kernel() -> list[str]:
    """What a good bug report would add, and the advice depends on."""
    modules: Any = sys.modules
    lines = [f"{name}=={modules[name].__version__}" for name in _LIBRARIES if hasattr(modules.get(name), "__version__")]
    if "torch" in modules and modules["torch"].cuda.is_initialized():
        lines.append(f"GPU: {modules['torch'].cuda.get_device_name()}")
    return lines
