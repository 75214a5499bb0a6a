"""Makes a call seem to come from a line of the recipe, so that the probe finds that line on the stack."""

from collections.abc import Callable
from typing import Any

from ampdoctor.model.site import Site


def call_at(site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    code = compile("\n" * (site.line - 1) + "function(*args, **kwargs)", site.path, "eval")
    return eval(code, {"function": function, "args": args, "kwargs": kwargs})
