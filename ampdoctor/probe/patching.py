"""Wraps a library's functions and methods, in a way that can be undone."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]

_INHERITED = object()
_undo: list[Callable[[], object]] = []


def wrap(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Route `owner.name(...)` through the decorated function, which gets the original first and then the arguments.

    A name that this version of the library lacks is left alone.
    """

    def install(wrapper: Wrapper) -> Wrapper:
        found: Any = inspect.getattr_static(owner, name, None)
        if found is None:
            return wrapper
        binding = type(found) if isinstance(found, classmethod | staticmethod) else None
        original = found.__func__ if binding else found
        # Such as autograd's `Function.apply` from torch 2.14 on.
        if isinstance(found, types.ClassMethodDescriptorType):
            binding = classmethod

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        replace(owner, name, binding(wrapped) if binding else wrapped)
        return wrapper

    return install


class _TensorMethod:
    """torch hands `__torch_function__` the method that it finds on the class, and subclasses look that up in tables."""

    def __init__(self, original: Callable[..., Any], wrapper: Wrapper) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._wrapper = wrapper

    def __get__(self, tensor: object, owner: type | None = None) -> Callable[..., Any]:
        return self if tensor is None else types.MethodType(self, tensor)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def wrap_tensor_method(owner: type, name: str, wrapper: Wrapper) -> None:
    """As `wrap` does, with a method that is equal to the original."""
    replace(owner, name, _TensorMethod(getattr(owner, name), wrapper))


def replace(owner: Any, name: str, value: object) -> None:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    on_undo(lambda: delattr(owner, name) if before is _INHERITED else setattr(owner, name, before))


def on_undo(action: Callable[[], object]) -> None:
    _undo.append(action)


def undo_patches() -> None:
    while _undo:
        _undo.pop()()
