"""Keeps the end of what a script prints."""

import os
import re
import threading

_KEPT_BYTES = 64 * 1024
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class OutputTail:
    def __init__(self) -> None:
        self._reading_end, self.writing_end = os.pipe()
        self._kept = b""
        self._reader = threading.Thread(target=self._drain, daemon=True)
        self._reader.start()

    def text(self) -> str:
        """As a terminal would be left showing it: no colours, and only the last state of a progress bar."""
        self._reader.join(timeout=1)
        text = _ESCAPES.sub("", self._kept.decode(errors="replace"))
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")).strip("\n")

    def _drain(self) -> None:
        with open(self._reading_end, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_KEPT_BYTES):
                self._kept = (self._kept + chunk)[-_KEPT_BYTES:]
