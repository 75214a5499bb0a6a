"""Reads a notebook's loss table, or any other that has a loss column. The text is in lower case."""

import re
from collections.abc import Iterator

NUMBER = r"[-+]?(?:\d{1,40}(?:\.\d{0,40})?(?:e[-+]?\d{1,3})?|nan(?![a-z])|inf(?:inity)?(?![a-z]))"
_BETWEEN_CELLS = r"[\s|,;]+"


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
    at = 0
    for line in text.split("\n"):
        at += len(line) + 1
        if "loss" in line and (heading := _columns(line)):
            columns = heading
        elif columns and line.strip(" \t|-:"):
            cells = re.split(_BETWEEN_CELLS, line.replace("no log", "-").strip(" \t|"))
            if len(cells) < 2 or not re.fullmatch(r"[\d./]+", cells[0]):
                columns = []
            for column, cell in zip(columns, cells, strict=False):
                if re.fullmatch(NUMBER, cell):
                    yield at, column, float(cell)


def _columns(line: str) -> list[str]:
    if len(line) > 400 or not line.lstrip(" \t|").startswith(("step", "epoch", "iter")):
        return []
    line = re.sub(r"(training|train|validation|eval|val|grad) (loss|norm)", r"\1_\2", line)
    names = re.split(_BETWEEN_CELLS, line.strip(" \t|"))
    return [] if any(re.fullmatch(NUMBER, name) or ":" in name or "=" in name for name in names) else names
