"""An exception, whether a run raised it or a paste shows it; and the one that we raise for bad input."""

from dataclasses import dataclass


class InputError(Exception):
    """Wrong usage or unreadable input. The message is one line for the user."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    path: str
    line: int
    function: str = ""
    code: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class RaisedError:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    """Outermost first."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.type and self.message else self.type or self.message
