"""Carries along, from op to op, where each dtype came from."""

from collections.abc import Sequence
from typing import Literal

import torch

from ampdoctor.model.tensors import Origin
from ampdoctor.model.training import Autocast
from ampdoctor.probe import sites
from ampdoctor.probe.ops.kinds import OpKind
from ampdoctor.probe.ops.tags import Tag
from ampdoctor.probe.values import dtype_name


def inherit_origin(
    kind: OpKind, tag: Tag, dtype: torch.dtype, sources: Sequence[Tag], region: Autocast | None, in_module: bool
) -> None:
    """Tag a new tensor. It takes the origin of the first input that has its dtype, or else this op is the origin."""
    tag.dtype = dtype
    for source in sources:
        if source.dtype is dtype and source is not tag:
            tag.origin, tag.before = source.origin, source.before
            return
    source_tag = next((each for each in sources if each.dtype.is_floating_point and each is not tag), None)
    if source_tag is None:
        tag.origin = _origin_here("array" if kind.name == "lift_fresh" else "created", in_module)
        return
    tag.before = (source_tag.dtype, source_tag.origin)
    if region is not None and region.dtype == dtype_name(dtype):
        tag.origin = Origin(how="autocast", site=region.site, in_forward=in_module)
        return
    tag.origin = _origin_here("cast", in_module)
    if in_module and tag.origin.library and source_tag.before and source_tag.before[0] is dtype:
        # A library's norm or softmax went up to fp32 and came back, which decides nothing.
        tag.origin = source_tag.before[1]


def follow_raw_copy(target: Tag, source: Tag) -> None:
    """`deepcopy` copies a tensor's memory as bytes."""
    target.dtype, target.origin, target.before = source.dtype, source.origin, source.before


def _origin_here(how: Literal["created", "array", "cast"], in_module: bool) -> Origin:
    caller = sites.caller()
    library = "" if caller.casts_directly else caller.library
    return Origin(how=how, site=caller.site, call=caller.call, library=library, in_forward=in_module)
