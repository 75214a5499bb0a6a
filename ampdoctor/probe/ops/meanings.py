"""Notices two kinds of data whose meaning matters: positions, and labels."""

from collections.abc import Sequence
from typing import Any

import torch

from ampdoctor.model.site import Site
from ampdoctor.model.tensors import InexactPositions
from ampdoctor.model.training import Milestone
from ampdoctor.probe import values
from ampdoctor.probe.journal import Journal
from ampdoctor.probe.models import Models
from ampdoctor.probe.ops.kinds import OpKind
from ampdoctor.probe.ops.table import Row
from ampdoctor.probe.ops.tags import Tag

_COUNTS_EXACTLY_TO = {torch.bfloat16: 256, torch.float16: 2048}
_KEEP_COUNTING = frozenset({"_to_copy", "add", "clone", "repeat"})
_PRODUCTS = frozenset({"mul", "mm", "bmm"})
_LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward"})
WATCHED_OPS = _KEEP_COUNTING | _PRODUCTS | _LOSSES | {"arange"}


class Meanings:
    def __init__(self, journal: Journal, models: Models) -> None:
        self._journal = journal
        self._models = models
        self._labels: list[tuple[Site | None, torch.Tensor]] = []
        self._reported = False

    def see(
        self, kind: OpKind, row: Row, args: Sequence[Any], sources: Sequence[Tag], output: torch.Tensor, tag: Tag
    ) -> None:
        name = kind.name
        if name in _LOSSES:
            if torch.is_grad_enabled():
                self.see_labels(args[1], args[4], row.site)
        elif name == "arange":
            if len(args) < 3 or args[2] == 1:
                tag.counts_to = output.numel() - 1
                self._check(row, tag, tag.counts_to, output.dtype)
        elif name in _KEEP_COUNTING:
            if len(sources) == 1 and sources[0].counts_to:
                tag.counts_to = sources[0].counts_to
                self._check(row, tag, tag.counts_to, output.dtype)
        elif len(sources) == 2:
            for positions, factor in (sources, sources[::-1]):
                if positions.counts_to:
                    self._check_frequencies(row, positions.counts_to, factor)

    def see_labels(self, labels: torch.Tensor, ignored: int, site: Site | None) -> None:
        if not labels.is_meta and len(self._labels) < 64:
            self._labels.append((site, (labels != ignored).any()))

    def read_labels(self) -> None:
        """A pass had labels if any of its losses did."""
        seen, self._labels = self._labels, []
        if seen:
            had_labels = any(values.read([answer for _, answer in seen]))
            kind: Any = "labels-seen" if had_labels else "labels-all-ignored"
            self._journal.write_once(Milestone(kind=kind, site=seen[0][0]))

    def _check_frequencies(self, row: Row, largest: int, factor: Tag) -> None:
        """Rotary frequencies stay coarse when they are cast up again from a 16-bit buffer."""
        module = row.place.module() if row.place else None
        frequencies = getattr(module, "inv_freq", None)
        if isinstance(frequencies, torch.Tensor):
            stored = Tag(frequencies.dtype)
            stored.origin = factor.before[1] if factor.before and factor.dtype is not stored.dtype else factor.origin
            self._check(row, stored, largest, frequencies.dtype)

    def _check(self, row: Row, tag: Tag, largest: int, dtype: torch.dtype) -> None:
        if not self._reported and largest > _COUNTS_EXACTLY_TO.get(dtype, largest):
            self._reported = True
            self._journal.write(
                InexactPositions(
                    dtype=values.dtype_name(dtype),
                    largest=largest,
                    module=self._models.name(row.place),
                    site=row.site,
                    made_at=tag.origin.site if tag.origin else None,
                    by_autocast=tag.origin is not None and tag.origin.how == "autocast",
                )
            )
