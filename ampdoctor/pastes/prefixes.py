"""Takes off what launchers, schedulers, containers, loggers and mail put before each line."""

import re
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d(?:/\d{2,4})?|[A-Z][a-z]{2} [ \d]\d)"
_TIME = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_PREFIX = re.compile(
    # Those that name a process: torchrun, mpirun, Ray, srun, pdsh, Docker Compose and kubectl.
    r" ?(?P<process>\[(?:rank|default) ?\d+\]:|\[\d+,(?:mpirank:)?\d+[^\]]{0,20}\]<std(?:out|err)>:"
    r"|\(\w{1,60} pid=\d+[^)]{0,40}\)| {0,3}\d{1,4}:(?= |$)|[\w.-]{1,40}[-_]\d{1,3} {1,20}\|(?= |$)"
    r"|(?:[a-z][a-z.-]{0,30}\d[\w.-]{0,30}|\d{1,3}(?:\.\d{1,3}){3}):(?= |$)|\[pod/[^\]]{1,200}\]) ?"
    rf"|(?P<time>\[?(?:{_DATE}[T _])?{_TIME}\]?)(?: std(?:out|err) [FP])?[ \t]?"
    r"|[\w.-]{1,60} [\w.-]{1,40}\[\d{1,9}\]: ?|\d{1,6}\.\ds[ \t]\d{1,6}[ \t]| {0,3}>(?: |(?=>)|$)|E {3}"
)
_MOST_PREFIXES = 8
_LONGEST_PREFIX = 200
_DIGITS_ALIKE = str.maketrans("123456789", "000000000")


class Line(NamedTuple):
    text: str
    process: str = ""
    """Tells apart the processes whose lines are interleaved."""
    time: str = ""
    width: int = 0
    """Its length as pasted, prefixes included, or 0 if it was padded."""


def strip_prefixes(text: str) -> list[Line]:
    lines = [_stripped(Line(row, width=0 if row.endswith("  ") else len(row))) for row in text.split("\n")]
    if lead := _lead_of_traceback(lines) or _lead_of_every_line(lines):
        prefix = re.compile(re.sub(r"\d+", r"\\d{1,12}", re.escape(lead)) + " ?")
        for index, line in enumerate(lines):
            if found := prefix.match(line.text):
                lines[index] = _stripped(line._replace(text=line.text[found.end() :]))
    # A line that lacks the innermost prefixes of the one above may be the rest of it, wrapped.
    for index in range(1, len(lines)):
        if lines[index - 1].process.startswith(lines[index].process):
            lines[index] = lines[index]._replace(process=lines[index - 1].process)
    return lines


def _stripped(line: Line) -> Line:
    start, process, time = 0, line.process, line.time
    for _ in range(_MOST_PREFIXES):
        if not (found := _PREFIX.match(line.text, start)):
            break
        process += (found["process"] or "").strip()
        time = time or found["time"] or ""
        start = found.end()
    return Line(line.text[start:], process, time, line.width) if start else line


def _lead_of_traceback(lines: list[Line]) -> str:
    """Whatever stands before a frame, and before the line next to it as well, is a prefix."""
    for line, following in pairwise(lines):
        lead, is_frame, _ = line.text.partition(' File "')
        if is_frame:
            lead = lead.rstrip()
            return lead if len(lead) <= _LONGEST_PREFIX and shape(following.text).startswith(shape(lead)) else ""
    return ""


def _lead_of_every_line(lines: list[Line]) -> str:
    rows = [shape(line.text[:_LONGEST_PREFIX]) for line in lines if line.text.strip()]
    shared = commonprefix(rows) if len(rows) > 2 else ""  # noqa: RUF071 (these are not paths)
    lead = shared[: max(shared.rfind(end) + len(end) - 1 if end in shared else 0 for end in (": ", " - ", "] "))]
    return "" if not lead or re.search(r"loss|error|warning|0bit|[{'\"]", lead.lower()) or "0" not in lead else lead


def shape(text: str) -> str:
    """The text with every digit as 0."""
    return text.translate(_DIGITS_ALIKE)
