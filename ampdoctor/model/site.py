"""A place in a source file."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    path: str
    line: int
    span: tuple[int, int, int, int] | None = None
    """The expression that was running: first line, UTF-8 column, last line, end column. Python 3.10 has none."""
