"""Arranges what a trace knows of each module into layers."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ampdoctor.model.tensors import GradientError, Op, Parameter
from ampdoctor.model.trace import Trace
from ampdoctor.rulekit.measures import relative_error
from ampdoctor.rulekit.phrases import name_patterns, short_dtype

_OUTSIDE = "(no module)"
_ROOT = "(top level)"


@dataclass(slots=True)
class Part:
    """A module, or several taken together."""

    name: str
    parameters: list[Parameter] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    gradients: list[GradientError] = field(default_factory=list)
    nonfinite: list[Op] = field(default_factory=list)
    crashed: bool = False
    inside: list["Part"] = field(default_factory=list)

    @property
    def weights(self) -> Counter[str]:
        return _shares((_stored_as(each), each.size) for each in self.parameters)

    @property
    def weight_gradients(self) -> Counter[str]:
        """`frozen` only if every weight is, and `missing` for a trainable weight that got none."""
        trained = [(short_dtype(each.grad_dtype or "missing"), each.size) for each in self.parameters if each.trainable]
        return _shares(trained or [("frozen", each.size) for each in self.parameters])

    @property
    def activations(self) -> Counter[str]:
        forward = [op for op in self.ops if op.phase == "forward"]
        computed = [op for op in forward if op.largest is not None or op in self.nonfinite]
        return _shares((short_dtype(op.outputs[0]), 1) for op in computed or forward)

    @property
    def is_blank(self) -> bool:
        return not (self.parameters or self.activations or self.peaks("backward") or self.nonfinite or self.crashed)

    def peaks(self, phase: str) -> dict[str, float]:
        """The largest finite magnitude that was held in each dtype."""
        peaks: dict[str, float] = {}
        for op in self.ops:
            if op.phase == phase and op.largest is not None:
                dtype = short_dtype(op.outputs[0])
                peaks[dtype] = max(peaks.get(dtype, 0.0), op.largest)
        return peaks

    @property
    def distance(self) -> float | None:
        """Of its weights' gradients from those of the fp32 replay, as a share of their norm."""
        if not any(each.reference_norm for each in self.gradients):
            return None
        error = relative_error(self.gradients)
        return math.inf if math.isnan(error) else error


class Layers:
    def __init__(self, trace: Trace) -> None:
        self._modules = _modules_of(trace)
        self._stacks = _stacks_among([module.name for module in self._modules])

    def in_order(self) -> list[Part]:
        """Each block of a stack as one part, and every other module by itself, in the order in which they ran."""
        members: dict[str, list[Part]] = {}
        for module in self._modules:
            words = module.name.split(".")
            members.setdefault(".".join(words[: min(self._indices(words), default=len(words)) + 1]), []).append(module)
        layers = [_together(name, parts) for name, parts in members.items()]
        for layer, parts in zip(layers, members.values(), strict=True):
            layer.inside = self._folded(parts) if [part.name for part in parts] != [layer.name] else []
        return layers

    def by_kind(self) -> list[Part]:
        """The modules, with those that repeat from block to block with the same dtypes as one part."""
        return self._folded(self._modules)

    def _folded(self, modules: Sequence[Part]) -> list[Part]:
        alike: dict[tuple[str, ...], dict[tuple[frozenset[str], ...], list[Part]]] = {}
        for module in modules:
            words = module.name.split(".")
            indices = self._indices(words)
            template = tuple("" if position in indices else word for position, word in enumerate(words))
            dtypes = tuple(map(frozenset, (module.weights, module.activations, module.weight_gradients)))
            alike.setdefault(template, {}).setdefault(dtypes, []).append(module)
        groups = [parts for by_dtypes in alike.values() for parts in by_dtypes.values()]
        return [_together(name_patterns(part.name for part in parts)[0][0], parts) for parts in groups]

    def _indices(self, words: Sequence[str]) -> list[int]:
        return [at for at, word in enumerate(words) if word.isdecimal() and tuple(words[:at]) in self._stacks]


def shared_prefix(layers: Sequence[Part]) -> list[str]:
    """The words that wrappers put before the name of every layer with weights."""
    paths = [layer.name.split(".") for layer in layers if layer.parameters and "." in layer.name]
    # A bare number would say nothing, so the word before one stays.
    heads = [words[: -2 if words[-1].isdecimal() else -1] for words in paths]
    shared = takewhile(lambda column: len(set(column)) == 1 and not column[0].isdecimal(), zip(*heads, strict=False))
    return [column[0] for column in shared]


def short_name(name: str, prefix: Sequence[str]) -> str:
    """Without as much of the prefix as it has."""
    words = name.split(".")
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(words[:-1], prefix, strict=False))
    return ".".join(words[len(list(shared)) :])


def _modules_of(trace: Trace) -> list[Part]:
    modules: dict[str, Part] = {}

    def module(name: str) -> Part:
        return modules.get(name) or modules.setdefault(name, Part(name))

    bookkeeping = {call.site for call in trace.calls}
    for op in sorted(trace.ops, key=lambda op: (op.phase != "forward", not op.module)):
        # Autocast's copy of a weight is no activation, and nor is what scaling and clipping compute.
        incidental = (op.phase == "forward" and op.name == "_to_copy") or (not op.module and op.site in bookkeeping)
        if op.phase != "optimizer" and op.outputs and "float" in op.outputs[0] and not incidental:
            module(op.module or _OUTSIDE).ops.append(op)
    for first in trace.nonfinite:
        if first.op.phase == "forward" or not trace.progress.updates:
            module(first.op.module or _OUTSIDE).nonfinite.append(first.op)
    if trace.crash and trace.failed_op and trace.failed_op.module:
        module(trace.failed_op.module).crashed = True
    for parameter in trace.parameters:
        module(parameter.name.rpartition(".")[0] or _ROOT).parameters.append(parameter)
    for gradient in max((replay.gradients for replay in trace.replays), key=relative_error, default=()):
        module(gradient.name.rpartition(".")[0] or _ROOT).gradients.append(gradient)
    shown = [part for part in modules.values() if not part.is_blank]
    return sorted(shown, key=lambda part: part.name == _OUTSIDE)


def _stacks_among(names: Iterable[str]) -> set[tuple[str, ...]]:
    """The containers whose numbered members are blocks of one design: two of them hold a module of the same name."""
    members: dict[tuple[tuple[str, ...], tuple[str, ...]], set[str]] = {}
    for name in names:
        words = tuple(name.split("."))
        for at, word in enumerate(words[:-1]):
            if word.isdecimal():
                members.setdefault((words[:at], words[at + 1 :]), set()).add(word)
    return {container for (container, _), numbers in members.items() if len(numbers) > 1}


def _together(name: str, parts: Sequence[Part]) -> Part:
    whole = Part(name, crashed=any(part.crashed for part in parts))
    for part in parts:
        whole.parameters += part.parameters
        whole.ops += part.ops
        whole.gradients += part.gradients
        whole.nonfinite += part.nonfinite
    return whole


def _stored_as(parameter: Parameter) -> str:
    if parameter.quantized:
        return "int8" if parameter.dtype == "int8" else "4-bit"
    return short_dtype(parameter.dtype)


def _shares(amounts: Iterable[tuple[str, int]]) -> Counter[str]:
    shares: Counter[str] = Counter()
    for dtype, amount in sorted(amounts):
        shares[dtype] += max(1, amount)
    return shares
