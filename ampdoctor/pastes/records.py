"""Takes the text out of notebooks, JSON log records and escaped strings."""

import json
import re
from collections.abc import Iterator

_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "text", "textPayload", "line", "event", "data", "body")
_DEEPEST_RECORD = 4
_ESCAPES = {"n": "\n", "r": "\n", "t": "\t", '"': '"', "'": "'", "\\": "\\", "/": "/"}


def notebook_text(text: str) -> str:
    """Each cell's source and outputs. Empty if the text is no notebook."""
    notebook = _loaded(text)
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    return "\n\n".join(_cell_parts(cells))


def unpack(text: str) -> str:
    """Replace each line that is a JSON record, or holds an escaped traceback, by the text in it."""
    if text.lstrip().startswith("{") and '"cell_type"' in text and (cells := notebook_text(text)):
        return cells
    if text.lstrip().startswith("[") and isinstance(records := _loaded(text), list):
        return "\n".join(record if isinstance(record, str) else _record_text(record) for record in records) or text
    if '{"' not in text and "\\" not in text:
        return text
    return "\n".join(map(_unpacked_line, text.split("\n")))


def _cell_parts(cells: object) -> Iterator[str]:
    for cell in _objects(cells):
        yield _lines(cell.get("source"), "")
        for output in _objects(cell.get("outputs")):
            yield _lines(output.get("text"), "")
            for data in _objects([output.get("data")]):
                table = _lines(data.get("text/html"), "")
                yield table if "Loss</th>" in table else _lines(data.get("text/plain"), "")
            if "ename" in output:
                yield _lines(output.get("traceback"), "\n") or f"{output['ename']}: {output.get('evalue', '')}"


def _objects(value: object) -> list[dict[str, object]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _lines(value: object, separator: str) -> str:
    return separator.join(map(str, value)) if isinstance(value, list) else value if isinstance(value, str) else ""


def _loaded(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _unpacked_line(line: str) -> str:
    bare = line.strip().removesuffix(",")
    if bare.endswith("}") and (start := bare.find('{"')) >= 0 and isinstance(record := _loaded(bare[start:]), dict):
        return _record_text(record) or (line if record.keys().isdisjoint(_MESSAGE_KEYS) else "")
    if bare.startswith('"') and isinstance(string := _loaded(bare), str):
        return string.removesuffix("\n")
    # Only these show that a backslash is an escape, and not part of a Windows path.
    if "\\" in line and re.search(r"\\u001b\[|\\x1b\[|\\n {1,8}File \\?\"|\\n[\w.]{1,80}Error: |last\):?\\n", line):
        return re.sub(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrt\"'\\/])", _unescaped, line)
    return line


def _unescaped(escape: re.Match[str]) -> str:
    return _ESCAPES.get(escape[1]) or chr(int(escape[1][1:], 16))


def _record_text(record: object, depth: int = 0) -> str:
    """A record's message and traceback, and any metrics next to them."""
    parts = []
    for fields in _objects([record] if depth < _DEEPEST_RECORD else []):
        for key, value in fields.items():
            if isinstance(value, dict):
                parts.append(_record_text(value, depth + 1))
            elif key in _MESSAGE_KEYS or re.search(r"exc|err|trace|stack|value", key.lower()):
                parts.append(_lines(value, "\n").removesuffix("\n"))
            elif re.search(r"loss|norm|scale|epoch|reward", key.lower()):
                parts.append(f"'{key}': {value}")
    holds_settings = isinstance(record, dict) and not {"fp16", "bf16"}.isdisjoint(record)
    return "" if holds_settings else "\n".join(filter(None, parts))
