"""Wraps functions for good. The recorder's patches can be undone, and the guard must outlast that."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def around(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Route calls through the decorated function, which gets the original first. Missing names are skipped."""

    def install(wrapper: Function) -> Function:
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, _wrapped(owner, name, wrapper))
        return wrapper

    return install


def _wrapped(owner: Any, name: str, wrapper: Function) -> Any:
    original = getattr(owner, name)
    if isinstance(original, type):
        return constructed_by(original, functools.partial(wrapper, original))
    ancestors = owner.__mro__ if isinstance(owner, type) else ()
    declared = next((vars(base)[name] for base in ancestors if name in vars(base)), None)
    if isinstance(declared, classmethod):
        original = declared.__func__

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if not ancestors:
        # So that pickle finds it.
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    return type(declared)(wrapped) if isinstance(declared, classmethod | staticmethod) else wrapped


def constructed_by(original: type, construct: Function) -> type:
    """A stand-in for a native class whose constructor cannot be replaced."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return StandIn(original.__name__, (), {"__module__": original.__module__, "__doc__": original.__doc__})


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
