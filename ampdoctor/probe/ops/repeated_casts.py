"""A cast to the 16-bit dtype that a tensor already has runs no op, yet it would undo a fix to any earlier line."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ampdoctor.model.tensors import Origin
from ampdoctor.probe import sites
from ampdoctor.probe.ops.tags import set_origin
from ampdoctor.probe.patching import wrap_tensor_method
from ampdoctor.probe.values import HALF

if TYPE_CHECKING:
    from ampdoctor.probe.session import Session


def follow_repeated_casts(session: Session) -> None:
    def cast(method: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        if session.tally.forwards or not isinstance(result, torch.Tensor) or tensor.dtype not in HALF:
            return result
        names_it = method.__name__ != "to" or any(each is tensor.dtype for each in (*args, *kwargs.values()))
        if names_it and result.dtype is tensor.dtype and (caller := sites.caller()).casts_directly:
            with session.shielded():
                set_origin(result, Origin(how="cast", site=caller.site, call=caller.call))
        return result

    for name in ("half", "bfloat16", "to"):
        wrap_tensor_method(torch.Tensor, name, cast)
