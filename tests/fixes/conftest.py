import ast
import textwrap

import pytest

from ampdoctor.fixes.workspace import Workspace
from ampdoctor.model.intents import CallAt
from ampdoctor.model.site import Site


class Folder:
    """A user's working folder, whose script is train.py."""

    def __init__(self, path):
        self.path = path

    def write(self, content, name="train.py"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return file

    def site(self, start, name="train.py", workspace=None):
        """The site of the first and shortest call or operation whose code starts so."""
        file = self.path / name
        tree = ast.parse((workspace.edited if workspace else {}).get(file) or file.read_bytes())
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.BinOp)]
        spans = [
            (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
            for node in nodes
            if ast.unparse(node).startswith(start)
        ]
        return Site(path=str(file), line=min(spans)[0], span=min(spans))

    def call(self, start, name="train.py", workspace=None):
        return CallAt(self.site(start, name, workspace))

    def open(self, *arguments):
        return Workspace.open("train.py", self.path, arguments)

    def edited(self, *intents, arguments=()):
        """The text of each file that the fix changes."""
        return {change.name: change.after.decode() for change in self.open(*arguments).apply(intents).changes()}

    def script(self, *intents):
        edited = self.edited(*intents)
        assert list(edited) == ["train.py"]
        return edited["train.py"]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path.resolve())
