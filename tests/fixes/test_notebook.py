import json

import pytest

from ampdoctor.fixes.diffs import readable_diff
from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.workspace import Workspace
from ampdoctor.model.intents import CallAt, InsertStatements, RemoveStatement, SetArgument
from ampdoctor.model.site import Site, cell_path, split_cell_path

SETUP = "%pip install a \\\n    b\nfiles = !ls\nimport torch as th\nth?"
TRAIN = "%%time\n!echo 'é\nn = (1\n     % 2)\nif n:\n    %cd x\nm = load(n)"


def notebook(sources, lines=True, **style):
    cells = [{"cell_type": "markdown", "source": "import torch"}]
    for source in sources:
        written = source.splitlines(keepends=True) if lines else source
        cells.append({"cell_type": "code", "outputs": [{"source": "load(n)"}], "source": written})
    return json.dumps({"cells": cells, "nbformat": 4}, **style).replace("\n", "\r\n").encode()


def at(cell, line):
    return Site(path=cell_path("n.ipynb", cell), line=line)


def test_cell_paths():
    assert split_cell_path(cell_path("a#b/n.ipynb", 12)) == ("a#b/n.ipynb", 12)
    assert split_cell_path("train.py#cell-1") == ("train.py#cell-1", None)


@pytest.mark.parametrize("style", [{"indent": 1, "ensure_ascii": False}, {}, {"lines": False, "indent": 2}])
def test_only_the_cell_changes(folder, style):
    folder.write(notebook([SETUP, "%%bash\nif then", "", TRAIN, "m"], **style), "n.ipynb")
    site = Site(path=cell_path("n.ipynb", 5), line=7, span=(7, 4, 7, 11))
    fixed = Workspace.open("n.ipynb", folder.path).apply(
        [SetArgument(CallAt(site), "dtype", "torch.float32"), InsertStatements(site, "$target.train()")]
    )
    train = TRAIN.replace("load(n)", "load(n, dtype=th.float32)\nm.train()")
    assert fixed.changes()[0].after == notebook([SETUP, "%%bash\nif then", "", train, "m"], **style)
    assert readable_diff(fixed.changes(), context=0).splitlines() == [
        "--- a/n.ipynb#cell-5",
        "+++ b/n.ipynb#cell-5",
        "@@ -7 +7,2 @@",
        "-m = load(n)",
        "+m = load(n, dtype=th.float32)",
        "+m.train()",
    ]
    assert [fixed.original_site(at(*place)) for place in [(5, 8), (6, 1)]] == [at(5, 7), at(6, 1)]


def test_an_import_goes_into_the_cell_below_its_magics(folder):
    folder.write(notebook(["import os", "%%time\n!pip install x\nf()", "# Why.\ng()", "h()"]), "n.ipynb")
    fixed = Workspace.open("n.ipynb", folder.path).apply(
        [
            InsertStatements(at(3, 3), "torch.a()"),
            InsertStatements(at(4, 2), "b()", imports=("from x import b",)),
            RemoveStatement(CallAt(at(5, 1))),
        ]
    )
    cells = [
        "import os",
        "%%time\n!pip install x\nimport torch\n\nf()\ntorch.a()",
        "from x import b\n\n# Why.\ng()\nb()",
        "",
    ]
    assert fixed.changes()[0].after == notebook(cells)
    assert fixed.original_site(at(4, 1)) == at(4, 1)


@pytest.mark.parametrize(
    ("content", "site", "reason"),
    [
        (notebook(["f()"]), at(3, 1), "names no cell"),
        (notebook(["f()", "g()"]), at(2, 2), "has no line 2"),
        (notebook(["%time f()"]), at(2, 1), "has no call"),
        (b"{}", at(1, 1), "not a notebook"),
    ],
)
def test_a_refusal_names_its_reason(folder, content, site, reason):
    folder.write(content, "n.ipynb")
    with pytest.raises(NoSafeEdit, match=reason):
        Workspace.open("n.ipynb", folder.path).apply([SetArgument(CallAt(site), "k", "1")])
