"""The fp32 twin of a piece of tensor memory. It has the same layout, so views and in-place writes need no care."""

import weakref

import torch

from ampdoctor.probe.ops.table import Row
from ampdoctor.probe.ops.tags import tag_of
from ampdoctor.probe.values import HALF


class Shadow:
    __slots__ = ("__weakref__", "borrowed", "dtype", "error", "flat", "rounded_by")

    def __init__(self, flat: torch.Tensor, dtype: torch.dtype, borrowed: bool) -> None:
        self.flat: torch.Tensor | None = flat
        self.dtype = dtype
        self.borrowed = borrowed
        """It is a parameter's own memory."""
        self.error: torch.Tensor | None = None
        """How far the real values are from it, as a share of its norm."""
        self.rounded_by: Row | None = None
        """The last op that computed these values in 16 bits."""


class Shadows:
    def __init__(self) -> None:
        self._alive: weakref.WeakSet[Shadow] = weakref.WeakSet()

    def size(self) -> int:
        return sum(each.flat.nbytes for each in list(self._alive) if each.flat is not None and not each.borrowed)

    def release(self) -> None:
        for shadow in list(self._alive):
            shadow.flat = None
        self._alive.clear()

    def attach(self, tensor: torch.Tensor, twin: torch.Tensor, *, borrowed: bool = False) -> Shadow:
        size = _elements_in_storage(tensor)
        same_layout = twin.stride() == tensor.stride() and twin.storage_offset() == tensor.storage_offset()
        if same_layout and _elements_in_storage(twin) >= size:
            return self._attach(tensor, twin.as_strided((size,), (1,), 0), borrowed)
        flat = twin.new_zeros(size)
        _like(flat, tensor).copy_(twin)
        return self._attach(tensor, flat, False)

    def make_writable(self, tensor: torch.Tensor) -> None:
        shadow = shadow_of(tensor)
        if shadow is None or shadow.flat is None:
            whole = tensor.as_strided((_elements_in_storage(tensor),), (1,), 0)
            self._attach(tensor, whole.to(torch.float32, copy=True), False)
        elif shadow.borrowed:
            shadow.flat, shadow.borrowed = shadow.flat.clone(), False

    def _attach(self, tensor: torch.Tensor, flat: torch.Tensor, borrowed: bool) -> Shadow:
        shadow = tag_of(tensor).shadow = Shadow(flat, tensor.dtype, borrowed)
        self._alive.add(shadow)
        return shadow


def shadow_of(tensor: torch.Tensor) -> Shadow | None:
    shadow = tag_of(tensor).shadow
    if shadow is None or shadow.flat is None or shadow.dtype is not tensor.dtype:
        return None
    return shadow if shadow.flat.numel() == _elements_in_storage(tensor) else None


def in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """What the tensor would hold had the pass run in fp32."""
    shadow = shadow_of(tensor)
    if shadow is not None and shadow.flat is not None:
        return _like(shadow.flat, tensor)
    return tensor.float() if tensor.dtype in HALF else tensor


def forget(tensor: torch.Tensor) -> None:
    tag_of(tensor).shadow = None


def _like(flat: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())


def _elements_in_storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
