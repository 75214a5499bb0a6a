"""Config files that choose a precision, which findings point into as they do into code."""

import os

from ampdoctor.model.process import Source
from ampdoctor.probe.journal import Journal


def record_config_file(journal: Journal, given: object) -> str:
    """Its absolute path, or nothing where `given` names no file."""
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
        return ""
    path = os.path.abspath(given)
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        journal.write_once(Source(path=path, text=file.read()))
    return path
