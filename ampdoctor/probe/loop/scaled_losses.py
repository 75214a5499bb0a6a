"""Tells whether a backward pass starts from a scaled loss, by a mark that the scaling leaves in the autograd graph."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

_MARK = "ampdoctor_scaling"
_MOST_NODES = 64


@dataclass(frozen=True, slots=True)
class Scaling:
    loss: torch.Tensor
    """As it was before."""
    scale: float | None


def mark(scaled: torch.Tensor, scaling: Scaling) -> None:
    node: Any = scaled.grad_fn
    if node is not None:
        node.metadata[_MARK] = scaling


def scaling_of(roots: list[torch.Tensor]) -> Scaling | None:
    """A script may divide or sum its losses after it has scaled them."""
    waiting: deque[Any] = deque(root.grad_fn for root in roots if root.grad_fn is not None)
    for _ in range(_MOST_NODES):
        if not waiting:
            break
        node = waiting.popleft()
        if found := node.metadata.get(_MARK):
            return found if isinstance(found, Scaling) else None
        waiting.extend(parent for parent, _ in node.next_functions if parent is not None)
    return None
