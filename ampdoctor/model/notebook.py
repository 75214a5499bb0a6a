"""A notebook's code, and the lines in it that only IPython understands."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

SHELL_NAME = "_ampdoctor_shell"
"""The variable through which a translated cell calls the magics that are carried out."""
PYTHON_CELL_MAGICS = ("capture", "memit", "prun", "time", "wandb")
"""Cell magics that run their body once, as Python, and keep its variables."""

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#[^\r\n]*)?[\r\n]+)*[ \t]*%%(\w+|!)([^\r\n]*)")
_ASSIGNED = r"""(?:[\w.,*()\[\] \t]|\["[\w -]*"\]|\['[\w -]*'\])+"""
_ESCAPE = re.compile(rf"[ \t]*(?:(?=\S){_ASSIGNED}=[ \t]*(?=!(?!=)|%[%A-Za-z])|(?=[%!?]|[\w.*]+\?\??\s*\Z))")
# IPython takes these for magics even without a %, where they cannot be Python.
_BARE_MAGIC = re.compile(
    r"[ \t]*(?=(?:pip|conda|cd|ls|pwd|mkdir|cat|cp|mv|rm|env|run|time|load_ext|matplotlib)"
    r"(?:[ \t]+(?!(?:if|in|is|and|or|not)\b)(?:[\w~\"'$]|[-./][^\s=])))"
)
_ALONE = re.compile(r"\s*(?:cd|ls|pwd|env)\s*")
_TOKEN = re.compile(
    r"""\#[^\r\n]*|\\(?:\r\n?|\n)|\r\n?|[\n()\[\]{}]"""
    r"""|(\"\"\"|''')(?:\\.|[^\\])*?\1|(["'])(?:\\\r\n|\\.|[^\\\r\n])*?\2""",
    re.DOTALL,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Cell:
    path: str
    code: str
    """Plain Python, with each statement on the line that it has in the notebook."""
    may_raise: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Notebook:
    path: str
    cells: tuple[Cell, ...]
    notes: tuple[str, ...] = ()
    """What the report must say about how the notebook was read."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Magic:
    """A magic, a shell escape or a request for help, by its offsets in the cell."""

    start: int
    end: int
    text: str
    """On one line, and with its leading `%` or `!`."""


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def in_brief(magic: str) -> str:
    """For the report. Later words may be a token."""
    brief = re.match(r"\W*[^\s=]*(?:\s+[\w./-]{1,24}(?!\S))?", magic)
    start = brief[0] if brief else ""
    return f"`{start}{'' if start == magic.strip() else ' ...'}`"


def cell_magic(cell: str) -> Magic | None:
    """The `%%` line that opens the cell."""
    match = _CELL_MAGIC.match(cell)
    return Magic(start=match.start(1) - 2, end=match.end(), text=f"%%{match[1]}{match[2]}") if match else None


def name_of(magic: Magic) -> str:
    """Empty for anything but a `%` or `%%` magic."""
    match = re.match(r"%%?(\w+)", magic.text)
    return match[1] if match else ""


def line_magics(cell: str) -> Iterator[Magic]:
    """Only the start of a logical line can hold one: a `%` or `!=` in brackets or in a string is Python."""
    at = 0
    while line := _LINE.match(cell, at):
        escape = _ESCAPE.match(line[0])
        bare = _BARE_MAGIC.match(line[0]) or (_ALONE.fullmatch(cell) and re.match(r"[ \t]*(?=\w)", line[0]))
        if not (found := escape or bare):
            at = _end_of_statement(cell, at)
            continue
        start = at + found.end()
        while line[0].rstrip().endswith("\\") and (following := _LINE.match(cell, line.end())):
            line = following
        at = line.end()
        written = cell[start:at].rstrip()
        text = re.sub(r"\\[ \t]*[\r\n]+", " ", written)
        yield Magic(start=start, end=start + len(written), text=text if escape else f"%{text}")


def _end_of_statement(cell: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(cell, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth <= 0 and token[0][0] in "\r\n":
            return token.end()
    return len(cell)
