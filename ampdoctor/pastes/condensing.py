"""Cuts a long log down to its start, its end and the first sight of each thing of note in between."""

import re
from collections.abc import Iterable, Iterator

_HEAD = 2**16
_TAIL = 2**18
_FRAMES_BEFORE = 2**14
_LINES_BEFORE = 2**11
_AFTER = 2**11
_MOST_PER_SIGN = 32
# Each begins with a literal, which makes the search fast. What it matches is its key: a repeat is not kept again.
_SIGNS = (
    (r"Error:[^\n\d]{0,60}", _FRAMES_BEFORE),
    (r"Exception:[^\n\d]{0,60}", _FRAMES_BEFORE),
    (r"Warning:[^\n\d]{0,60}", _LINES_BEFORE),
    (r"loss\W{1,4}(?:nan|NaN|inf|0(?:\.0+)?(?=[,'\" \n]))", _LINES_BEFORE),
    (r"OVERFLOW", _LINES_BEFORE),
    (r"MatMul8bitLt", _LINES_BEFORE),
    (r"Watchdog caught", _LINES_BEFORE),
)


def condense(chunks: Iterable[str]) -> str:
    """Short text comes back whole."""
    pieces: list[tuple[int, str]] = []
    last_loss = (0, "")
    seen: dict[str, set[str]] = {sign: set() for sign, _ in _SIGNS}
    window, offset, searched = "", 0, 0
    for chunk in chunks:
        window += chunk
        if len(window) <= _HEAD + _TAIL:
            continue
        if not offset:
            pieces.append((0, window[:_HEAD]))
        # The end of the window waits for the next round, when what follows it is known.
        until = len(window) - _AFTER
        pieces += ((offset + start, window[start:end]) for start, end in _sights(window, searched, until, seen))
        if (at := window.rfind("loss", searched, until)) >= 0:
            start = max(0, at - _FRAMES_BEFORE)
            last_loss = (offset + start, window[start : at + _AFTER])
        offset += len(window) - _TAIL
        window, searched = window[-_TAIL:], _TAIL - 2 * _AFTER
    return _joined(sorted([*pieces, last_loss, (offset, window)]))


def _sights(window: str, start: int, end: int, seen: dict[str, set[str]]) -> Iterator[tuple[int, int]]:
    for sign, before in _SIGNS:
        room = _MOST_PER_SIGN - len(seen[sign])
        if not room:
            continue
        keys = dict.fromkeys(re.compile(sign).findall(window, start, end))
        for key in [key for key in keys if key not in seen[sign]][:room]:
            seen[sign].add(key)
            # The key alone may also be the start of a longer number.
            found = re.compile(f"(?={re.escape(key)}){sign}" if key[-1] == "0" else re.escape(key)).search(
                window, start
            )
            if found:
                yield max(0, found.start() - before), found.end() + _AFTER


def _joined(pieces: list[tuple[int, str]]) -> str:
    """Overlapping pieces merge. At a gap the cut lines go, since half a number is a wrong number."""
    runs, end = [""], 0
    for start, piece in pieces:
        if start > end:
            runs[-1] = runs[-1][: -1 - _to_line_break(runs[-1][: -_AFTER // 2 : -1])]
            runs.append(piece[_to_line_break(piece[: _AFTER // 2]) :])
        else:
            runs[-1] += piece[end - start :]
        end = max(end, start + len(piece))
    return "\n\n".join(runs)


def _to_line_break(text: str) -> int:
    found = re.search(r"[\r\n]", text)
    return found.start() if found else 0
