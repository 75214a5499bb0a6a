"""Reads a notebook's loss table, or any other that has a loss column. The text is in lower case."""

import re
from collections.abc import Iterator

NUMBER = r"[-+]?(?:\d{1,40}(?:\.\d{0,40})?(?:e[-+]?\d{1,3})?|nan(?![a-z])|inf(?:inity)?(?![a-z]))"
_DELIMITERS = "\t|;,"
_COUNTERS = ("step", "epoch", "iter", "global_step")


def with_rows_restored(text: str) -> str:
    """Copying Trainer's table can give all its cells on one line, or each on its own."""
    if "training loss" not in text:
        return text
    return re.sub(
        r"((?:step|epoch)\s{1,9}training loss(?:\s{1,9}validation loss)?)((?:\s{1,9}(?:[\d.]+|nan|no log))+)",
        _rows,
        text,
    )


def _rows(table: re.Match[str]) -> str:
    if re.match(r"[ \t]*\n\s*\S+[ \t]+\S", table[2]):
        return table[0]
    cells, columns = table[2].replace("no log", "-").split(), 3 if "validation" in table[1] else 2
    rows = (" ".join(cells[at : at + columns]) for at in range(0, len(cells), columns))
    return "\n".join(["", " ".join(table[1].split()), *rows, ""])


def table_cells(text: str) -> Iterator[tuple[int, str, float]]:
    """Each number in a table: where its row ends, its column's name, and its value."""
    columns: list[str] = []
    delimiter, at = "", 0
    for line in text.split("\n"):
        at += len(line) + 1
        if "loss" in line and (heading := _heading(line)):
            columns, delimiter = heading
        elif columns and line.strip(" \t|-:"):
            cells = _cells(line.replace("no log", "-"), delimiter)
            is_delimited = bool(delimiter) and len(cells) == len(columns)
            if not is_delimited and (len(cells) < 2 or not re.fullmatch(r"[\d./]+", cells[0])):
                columns = []
            for column, cell in zip(columns, cells, strict=False):
                if re.fullmatch(NUMBER, number := cell.replace(",", ".")):
                    yield at, column, float(number)


def _heading(line: str) -> tuple[list[str], str] | None:
    """The columns' names and the delimiter, which is empty for spaces."""
    if len(line) > 400 or any(mark in line for mark in ":=()"):
        return None
    line = re.sub(r"(training|train|validation|eval|val|grad) (loss|norm)", r"\1_\2", line)
    delimiter = next((delimiter for delimiter in _DELIMITERS if delimiter in line), "")
    names = _cells(line, delimiter)
    has_counter = any(name.startswith(_COUNTERS) for name in (names if delimiter else names[:1]))
    if not has_counter or any(re.fullmatch(NUMBER, name) for name in names):
        return None
    return names, delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    """A delimiter keeps empty cells in their place, as in a logger's CSV file."""
    cells = line.split(delimiter) if delimiter and delimiter in line else line.split()
    return [cell.strip(' "') for cell in cells]
