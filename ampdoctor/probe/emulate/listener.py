"""How the emulator tells the rest of the probe what it did."""

from typing import NoReturn, Protocol


class Listener(Protocol):
    def changed(self, text: str) -> None:
        """The run differs from the script as written, and the report must list it. A text may come more than once."""

    def cannot_run(self, text: str) -> NoReturn:
        """Something cannot be emulated or does not fit this machine, so the run ends with no verdict."""
