"""Tells the report what the guard switched off."""

from typing import Protocol

from ampdoctor.probe.guard import store


class Listener(Protocol):
    def changed(self, text: str, /) -> None:
        """Hear of one way in which this run differs from a plain one."""


class Notices:
    """Passes each text on once, whichever of the run's processes gives it."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def give(self, text: str) -> None:
        if store.is_first(f"notice {text}"):
            self._listener.changed(text)
