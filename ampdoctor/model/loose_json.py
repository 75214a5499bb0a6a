"""JSON as people write it by hand."""

import re

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#)[^\r\n]*|/\*.*?\*/|\b(?:True|False|None)\b', re.DOTALL)


def strict_json(text: str) -> str:
    """Comments are blanked and Python's constants respelled. Every offset stays as it was."""

    def strict(token: re.Match[str]) -> str:
        return token[0] if token[0][0] == '"' else _PYTHON_WORDS.get(token[0]) or re.sub(r"[^\r\n]", " ", token[0])

    return _TOKEN.sub(strict, text)
