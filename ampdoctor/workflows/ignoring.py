"""Sets aside the findings that the settings or a `# ampdoctor: ignore[rule-name]` comment ask not to hear of."""

import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ampdoctor.model.errors import InputError
from ampdoctor.model.finding import Finding
from ampdoctor.model.options import Options
from ampdoctor.model.report import Ignored
from ampdoctor.rulekit.registry import rule_named

_DIRECTIVE = re.compile(r"#\s*ampdoctor\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?")
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


@dataclass(frozen=True, slots=True)
class _Comment:
    line: int
    covers: range
    rules: tuple[str, ...]


def sift(findings: Iterable[Finding], sources: Mapping[str, str], options: Options) -> Iterator[Finding | Ignored]:
    comments = {path: _comments_in(path, text) for path, text in sources.items()}
    for finding in findings:
        if finding.rule in options.ignore:
            yield Ignored(finding=finding, reason="it is in `ignore`")
        elif not options.reports(finding.rule):
            yield Ignored(finding=finding, reason="it is not in `select`")
        elif place := _comment_on(finding, comments):
            yield Ignored(finding=finding, reason=f"a comment at {place} says so")
        else:
            yield finding


def vet_comments(script: str) -> None:
    """Refuses a misspelt comment before the run, as far as the script itself shows it."""
    if script.endswith(".py") and os.path.isfile(script):
        with open(script, encoding="utf-8-sig", errors="replace") as file:
            _comments_in(script, file.read())


def _comment_on(finding: Finding, comments: Mapping[str, list[_Comment]]) -> str:
    for site in (label.site for label in finding.labels if label.site):
        for comment in comments.get(site.path, ()):
            if site.line in comment.covers and finding.rule in comment.rules:
                return f"{os.path.basename(site.path)}:{comment.line}"
    return ""


def _comments_in(path: str, text: str) -> list[_Comment]:
    if not _DIRECTIVE.search(text):
        return []
    try:
        comments = list(_python_comments(text))
    except (tokenize.TokenError, SyntaxError):
        # A recipe, or a cell with shell commands.
        comments = [(number, row, range(number, number + 1)) for number, row in enumerate(text.split("\n"), 1)]
    return [
        _Comment(line, covers, _rules_named(directive[1], f"{path}, line {line}"))
        for line, comment, covers in comments
        for directive in _DIRECTIVE.finditer(comment)
    ]


def _python_comments(text: str) -> Iterator[tuple[int, str, range]]:
    """Each comment, with the lines of the statement that it is in or above. Of a block, that is only the header."""
    comments: list[tokenize.TokenInfo] = []
    first = 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            comments.append(token)
        elif token.type in (tokenize.NEWLINE, tokenize.ENDMARKER):
            yield from ((each.start[0], each.string, range(first or line, line + 1)) for each in comments)
            comments, first = [], 0
        elif token.type not in _LAYOUT:
            first = first or line


def _rules_named(listed: str | None, where: str) -> tuple[str, ...]:
    names = (listed or "").replace(",", " ").split()
    if not names:
        raise InputError(f"{where}: name the rule to ignore, as in `# ampdoctor: ignore[fp16-headroom]`")
    try:
        return tuple(rule_named(name).name for name in names)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
