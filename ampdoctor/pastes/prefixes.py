"""Takes off what launchers, schedulers, containers, loggers and mail put before each line."""

import re
from typing import NamedTuple

_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d(?:/\d{2,4})?|[A-Z][a-z]{2} [ \d]\d)"
_TIME = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_PREFIX = re.compile(
    # Those that name a process: torchrun, mpirun, Ray, srun, pdsh, Docker Compose and kubectl.
    r" ?(?P<process>\[(?:rank|default) ?\d+\]:|\[\d+,(?:mpirank:)?\d+[^\]]{0,20}\]<std(?:out|err)>:"
    r"|\(\w{1,60} pid=\d+[^)]{0,40}\)| {0,3}\d{1,4}:(?= |$)|[\w.-]{1,40}[-_]\d{1,3} {1,20}\|(?= |$)"
    r"|(?:[a-z][a-z.-]{0,30}\d[\w.-]{0,30}|\d{1,3}(?:\.\d{1,3}){3}):(?= |$)|\[pod/[^\]]{1,200}\]) ?"
    rf"|(?P<time>\[?(?:{_DATE}[T _])?{_TIME}\]?)(?: std(?:out|err) [FP])?[ \t]?"
    r"|\d{1,6}\.\ds[ \t]\d{1,6}[ \t]| {0,3}>(?: |(?=>)|$)|E {3}"
)
_MOST_PREFIXES = 8
HEADER = "Traceback (most recent call last)"


class Line(NamedTuple):
    text: str
    process: str = ""
    """Tells apart the processes whose lines are interleaved."""
    time: str = ""
    width: int = 0
    """Its length as pasted, prefixes included, or 0 if it was padded."""


def strip_prefixes(text: str) -> list[Line]:
    rows = text.split("\n")
    lines: list[Line] = []
    for row in rows:
        process = time = ""
        start = 0
        for _ in range(_MOST_PREFIXES):
            if not (found := _PREFIX.match(row, start)):
                break
            process += (found["process"] or "").strip()
            time = time or found["time"] or ""
            start = found.end()
        # A line with no prefix may be the rest of a wrapped one.
        process = process or (lines[-1].process if lines else "")
        lines.append(Line(row[start:], process, time, 0 if row.endswith("  ") else len(row)))
    return _without_unknown_prefix(lines)


def _without_unknown_prefix(lines: list[Line]) -> list[Line]:
    """Whatever stands before a traceback's header, and before its frames as well, is a prefix."""
    lead = next((line.text.partition(HEADER)[0] for line in lines if HEADER in line.text), "").rstrip()
    if not lead or len(lead) > 200:
        return lines
    prefix = re.compile(re.sub(r"\d+", r"\\d{1,12}", re.escape(lead)) + " ?")
    found = [prefix.match(line.text) for line in lines]
    if not any(
        at and line.text[at.end() :].lstrip().startswith("File ") for at, line in zip(found, lines, strict=True)
    ):
        return lines
    return [line._replace(text=line.text[at.end() :]) if at else line for at, line in zip(found, lines, strict=True)]
