"""The user's files as they were first read, and which files are not the user's."""

import os
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ampdoctor.fixes.errors import NoSafeEdit


@dataclass(frozen=True, slots=True)
class Change:
    path: Path
    """The real path, with no symlink in it."""
    name: str
    """Relative to the working folder."""
    before: bytes
    after: bytes


class Originals:
    """Reads each file once. Every workspace of a run shares one, so that all agree on what was there."""

    def __init__(self, cwd: str | os.PathLike[str]) -> None:
        self.cwd = Path(os.path.realpath(cwd))
        self._read: dict[Path, bytes] = {}

    def resolve(self, path: str | os.PathLike[str]) -> Path:
        return Path(os.path.realpath(self.cwd / path))

    def name(self, path: Path) -> str:
        try:
            return Path(os.path.relpath(path, self.cwd)).as_posix()
        except ValueError:  # Another drive.
            return path.as_posix()

    def read(self, path: Path) -> bytes:
        if path not in self._read:
            if not path.is_file():
                raise NoSafeEdit(f"{self.name(path)} is not a file on disk")
            try:
                self._read[path] = path.read_bytes()
            except OSError as error:
                raise NoSafeEdit(f"{self.name(path)} cannot be read: {error.strerror}") from error
        return self._read[path]


def foreign_owner(path: Path) -> str | None:
    """What the file belongs to, if not to the user."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "an installed package"
    if _in_hugging_face_cache(path):
        return "the Hugging Face cache"
    if path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib"))) or any(map(_is_stdlib, path.parents)):
        return "the standard library"
    return None


def _is_stdlib(folder: Path) -> bool:
    """The script may run under another interpreter than ours."""
    return bool(re.fullmatch(r"python3\.\d+t?|Lib", folder.name)) and os.path.isfile(folder / "os.py")


def _in_hugging_face_cache(path: Path) -> bool:
    roots = [os.environ.get("HF_MODULES_CACHE"), (home := os.environ.get("HF_HOME")) and f"{home}/modules"]
    return (
        any(root and path.is_relative_to(os.path.realpath(os.path.expanduser(root))) for root in roots)
        or "transformers_modules" in path.parts
        or re.search(r"/huggingface/modules/|/models--[^/]+/(blobs|snapshots)/", path.as_posix()) is not None
    )
