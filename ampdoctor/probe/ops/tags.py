"""What the probe knows about a piece of tensor memory.

A tag is kept on the storage. It then follows views, `param.data = ...` and re-wrapping in a Parameter, dies with the
memory, and is never written into a checkpoint.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ampdoctor.model.tensors import Origin
from ampdoctor.probe import internals

if TYPE_CHECKING:
    from ampdoctor.probe.ops.ranges import Reading
    from ampdoctor.probe.replay.shadows import Shadow


class Tag:
    __slots__ = ("before", "counts_to", "dtype", "origin", "reading", "shadow")

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.origin: Origin | None = None
        self.before: tuple[torch.dtype, Origin | None] | None = None
        """The dtype that it had before its last cast, and where that came from."""
        self.counts_to = 0
        """If it holds a range of whole numbers, the largest."""
        self.reading: Reading | None = None
        self.shadow: Shadow | None = None


def tag_of(tensor: torch.Tensor) -> Tag:
    try:
        attributes = tensor.untyped_storage().__dict__
    except (RuntimeError, ValueError):
        # Sparse tensors have no storage of their own.
        return Tag(tensor.dtype)
    tag: Tag | None = attributes.get("_ampdoctor")
    if tag is None:
        tag = attributes["_ampdoctor"] = Tag(tensor.dtype)
    return tag


def origin_of(tensor: torch.Tensor) -> Origin | None:
    return tag_of(internals.local_part(tensor)).origin


def set_origin(tensor: torch.Tensor, origin: Origin) -> None:
    tag = tag_of(internals.local_part(tensor))
    tag.dtype, tag.origin, tag.before = tensor.dtype, origin, None
