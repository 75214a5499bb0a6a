"""The files and arguments while one fix is being applied. A draft that fails is thrown away."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ampdoctor.fixes import documents
from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.files import Originals, foreign_owner
from ampdoctor.fixes.python.source import Source
from ampdoctor.fixes.text import Splice, Text, newline_of


class Draft:
    def __init__(
        self, originals: Originals, edited: Mapping[Path, bytes], script: Path, arguments: tuple[str, ...]
    ) -> None:
        self.originals = originals
        self.script = script
        self.arguments = arguments
        self.texts: dict[Path, Text] = {}
        """The files that this fix has touched."""
        self._edited = edited
        self._before: dict[Path, Text] = {}
        self._sources: dict[Path, Source] = {}

    def before(self, path: Path) -> Text:
        if path not in self._before:
            try:
                self._before[path] = Text.unedited(documents.decode(path, self._bytes_before(path)))
            except (ValueError, SyntaxError) as error:
                raise NoSafeEdit(f"{self.originals.name(path)} cannot be read: {error}") from error
        return self._before[path]

    def text(self, path: Path) -> Text:
        return self.texts.get(path) or self.before(path)

    def source(self, path: Path) -> Source:
        if documents.is_config(path):
            raise NoSafeEdit(f"{self.originals.name(path)} holds only settings, and this fix needs a change of code")
        if path not in self._sources:
            self._sources[path] = Source(path, self.originals.name(path), self.text(path))
        return self._sources[path]

    def require_users_own(self, path: Path) -> None:
        if owner := foreign_owner(path):
            raise NoSafeEdit(f"{path} belongs to {owner}, which is never edited")

    def edit(self, path: Path, splices: Iterable[Splice]) -> None:
        self.require_users_own(path)
        old = self.text(path)
        new = old.spliced(splices).with_newline(newline_of(old.string))
        if not documents.is_config(path):
            self._sources[path] = self.source(path).edited(new)
        self.texts[path] = new

    def changed(self) -> dict[Path, bytes]:
        return {
            path: self._encode(path) for path, text in self.texts.items() if text.string != self.before(path).string
        }

    def _bytes_before(self, path: Path) -> bytes:
        return self._edited[path] if path in self._edited else self.originals.read(path)

    def _encode(self, path: Path) -> bytes:
        try:
            return documents.encode(path, self.texts[path].string, self._bytes_before(path))
        except UnicodeEncodeError as error:
            name = self.originals.name(path)
            raise NoSafeEdit(f"the encoding of {name} cannot hold {error.object[error.start : error.end]!r}") from error
