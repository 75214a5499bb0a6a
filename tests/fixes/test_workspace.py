import json
import subprocess
import sys

import pytest

from ampdoctor.fixes.diffs import patch, patch_text, readable_diff
from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.workspace import Workspace
from ampdoctor.model.intents import CallAt, InsertStatements, RemoveStatement, RewriteCall, SetArgument
from ampdoctor.model.site import Site


def test_a_second_fix_builds_on_the_first(folder):
    file = folder.write("a = f()\nb = g()\nc = h()\n")
    start = folder.open()
    file.write_text("a = f()\nb = g()\nc = h()\n# Written after the workspace was opened.\n")
    first = start.apply([InsertStatements(folder.site("f("), "torch.x()")])
    second = first.apply([SetArgument(folder.call("g(", workspace=first), "k", "torch.y")])

    assert start.changes() == ()
    (change,) = second.changes()
    assert change.before == b"a = f()\nb = g()\nc = h()\n"
    assert change.after == b"import torch\n\na = f()\ntorch.x()\nb = g(k=torch.y)\nc = h()\n"
    assert second.changes(since=first)[0].before == first.edited[file]
    assert [second.original_site(Site(path="train.py", line=line)).line for line in range(1, 7)] == [1, 1, 1, 1, 2, 3]


def test_a_fix_is_all_or_nothing(folder):
    folder.write("f()\n")
    workspace, call = folder.open(), folder.call("f(")
    with pytest.raises(NoSafeEdit, match=r"collide at train\.py:1"):
        workspace.apply([RewriteCall(call, "g()"), RemoveStatement(call)])
    assert workspace.changes() == ()


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("env/lib/site-packages/a.py", "an installed package"),
        ("usr/dist-packages/a.py", "an installed package"),
        ("cache/huggingface/modules/a.py", "Hugging Face"),
        ("elsewhere/a.py", "Hugging Face"),
        ("other/lib/python3.12/a.py", "standard library"),
    ],
)
def test_library_code_is_never_edited(folder, monkeypatch, name, owner):
    monkeypatch.setenv("HF_MODULES_CACHE", str(folder.path / "elsewhere"))
    folder.write("", "other/lib/python3.12/os.py")
    (folder.path / "link.py").symlink_to(folder.write("f()\n", name))
    for path in (name, "link.py"):
        with pytest.raises(NoSafeEdit, match=owner):
            folder.edited(SetArgument(CallAt(Site(path=path, line=1)), "k", "1"))


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("train.py", b"a\r\nf()\r\n", b"a\r\nf()\r\ng()\r\n"),
        ("train.py", b"a\r\nb\nf()\r\n", b"a\r\nb\nf()\r\ng()\r\n"),
        ("train.py", b"a\rf()\r", b"a\rf()\rg()\r"),
        ("train.py", b"\xef\xbb\xbff()", b"\xef\xbb\xbff()\ng()"),
        ("train.py", b"a\r\nf()", b"a\r\nf()\r\ng()"),
        ("train.py", b"# coding: latin-1 \xe9\n'\xe9\x85'; f()\n", b"# coding: latin-1 \xe9\n'\xe9\x85'\nf()\ng()\n"),
        ("train.py", b"a\n\x0c\nf()\n", b"a\n\x0c\nf()\ng()\n"),
        ("train.py", b"try: a\nexcept E : b\nf()\n", b"try: a\nexcept E : b\nf()\ng()\n"),
        ("my runs/fine tune.py", b"f()\n", b"f()\ng()\n"),
        ('é "x".py', b"f()\n", b"f()\ng()\n"),
    ],
)
@pytest.mark.parametrize("repository", [None, ".."])
def test_git_applies_the_patch_from_the_working_folder(folder, name, before, after, repository):
    file, cwd = folder.write(before, f"work/{name}"), folder.path / "work"
    if repository:
        subprocess.run(["git", "init", "-q", repository], cwd=cwd, check=True)
    intent = InsertStatements(folder.site("f(", f"work/{name}"), "g()")
    changes = Workspace.open(name, cwd).apply([intent]).changes()
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], input=patch(changes), cwd=cwd, check=True)
    assert file.read_bytes() == after
    assert "g()" in json.dumps(patch_text(changes), ensure_ascii=False).encode().decode()
    assert "+g()" in readable_diff(changes).split("\n")


def test_the_text_of_a_patch_is_decoded_as_the_file_declares(folder):
    folder.write("# coding: latin-1\nf('é')\n".encode("latin-1"))
    assert "+f('é', k=1)\n" in patch_text(folder.open().apply([SetArgument(folder.call("f("), "k", "1")]).changes())
    with pytest.raises(NoSafeEdit, match="cannot hold '€'"):
        folder.open().apply([SetArgument(folder.call("f("), "k", "'€'")])


def test_code_too_deep_to_walk_is_refused(folder):
    folder.write("text = (" + " 'a'" * 900 + ")\nf()\n")
    with pytest.raises(NoSafeEdit, match="too long"):
        folder.edited(SetArgument(folder.call("f("), "k", "1"))


def test_editing_does_not_import_torch():
    code = "import sys, ampdoctor.fixes.workspace, ampdoctor.fixes.diffs; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
