"""Finds the words of a shell command, well enough to tell which paths it names."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_TOKEN = r"""(?sx)
    (?P<comment>\#[^\n]*|\\\n)
  | (?P<document><<-?\s*['"]?(?P<end>\w+)['"]?(?P<rest>[^\n]*)\n.*?\n\s*(?P=end)\b)
  | (?P<duplicate>\d*[<>]&[\d-]+)
  | (?P<redirect>[\d&]?(?:>>|>\||>&|>|<))
  | (?P<separator>\$?\(|[;&|)`\n])
  | (?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$(?!\()|[^\s;&|()<>`'"\\$])+)
"""
_PIECE = r"""(?s)'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)|([^'"\\]+)"""
_VARIABLE = r"\$(\w+)|\$\{(\w+)\}"
_UNEXPANDED = r"[*?\[{$`]"
_PREFIXES = ("if", "then", "else", "elif", "do", "while", "until", "!", "{", "env", "export", "time", "nohup", "exec")


class Word(NamedTuple):
    start: int
    end: int
    value: str
    """Without quotes, and with `~` and known variables expanded."""
    has_pattern: bool

    def spelled(self, value: str) -> str:
        """Shell text for another value, in which patterns and variables still work."""
        if not self.has_pattern:
            return shlex.quote(value)
        fixed = fixed_part(value)
        return shlex.quote(fixed) + re.sub(r"([\s;&|()<>'\"])", r"\\\1", value[len(fixed) :])


class Command(NamedTuple):
    words: list[Word]
    assignments: list[Word]
    redirections: list[Word]


def fixed_part(path: str) -> str:
    """A path up to the first of its components that the shell has yet to expand."""
    found = re.search(_UNEXPANDED, path)
    return path[: path.rfind("/", 0, found.start()) + 1] if found else path


def commands(text: str, variables: Mapping[str, str]) -> Iterator[Command]:
    # The shell sets PWD itself, to the staged folder.
    known = {name: value for name, value in variables.items() if name != "PWD"}
    command, redirected = Command([], [], []), False
    for token in _tokens(text, 0, len(text)):
        if token["separator"]:
            yield command
            command = Command([], [], [])
        elif token["word"]:
            word = _word(token, known)
            if redirected:
                command.redirections.append(word)
            elif command.words:
                command.words.append(word)
            elif re.match(r"\w+=", word.value):
                name, _, known[name] = word.value.partition("=")
                command.assignments.append(word)
            elif word.value not in _PREFIXES:
                command.words.append(word)
        redirected = bool(token["redirect"])
    yield command


def _tokens(text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    for token in re.compile(_TOKEN).finditer(text, start, end):
        if token["document"]:
            yield from _tokens(text, *token.span("rest"))
        else:
            yield token


def _word(token: re.Match[str], variables: Mapping[str, str]) -> Word:
    def expanded(text: str) -> str:
        return re.sub(_VARIABLE, lambda found: variables.get(found[1] or found[2], found[0]), text)

    value, has_pattern = "", False
    for single, double, escaped, bare in re.findall(_PIECE, re.sub(r"^~(?=/|$)", "${HOME}", token[0])):
        double, bare = expanded(re.sub(r'\\([\\"])', r"\1", double)), expanded(bare)
        has_pattern |= "$" in double or bool(re.search(_UNEXPANDED, bare))
        value += single + double + escaped + bare
    return Word(*token.span(), value, has_pattern)
