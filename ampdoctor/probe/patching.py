"""Wraps a library's functions and methods, in a way that can be undone."""

import functools
import inspect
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

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        replace(owner, name, binding(wrapped) if binding else wrapped)
        return wrapper

    return install


def replace(owner: Any, name: str, value: object) -> None:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    on_undo(lambda: delattr(owner, name) if before is _INHERITED else setattr(owner, name, before))


def on_undo(action: Callable[[], object]) -> None:
    _undo.append(action)


def undo_patches() -> None:
    while _undo:
        _undo.pop()()
