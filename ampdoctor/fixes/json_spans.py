"""Where the values of a JSON text stand, which `json` does not tell."""

import json
import re
from dataclasses import dataclass

_DECODER = json.JSONDecoder()
_FILLER = re.compile(r"[\s,:]*")


@dataclass(frozen=True, slots=True)
class Member:
    key_start: int
    start: int
    end: int


def skip_filler(text: str, at: int) -> int:
    match = _FILLER.match(text, at)
    return match.end() if match else at


def members(text: str, start: int) -> dict[str | int, Member]:
    """The members of the object or array at `start`, by key or index. The text must be valid JSON."""
    start = skip_filler(text, start)
    found: dict[str | int, Member] = {}
    at = skip_filler(text, start + 1)
    while text[at] not in "]}":
        key_start, key = at, len(found)
        if text[start] == "{":
            key, at = _DECODER.raw_decode(text, at)
            at = skip_filler(text, at)
        end = _DECODER.raw_decode(text, at)[1]
        found[key] = Member(key_start, at, end)
        at = skip_filler(text, end)
    return found
