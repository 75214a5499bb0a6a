import sys

import pytest

from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.model.intents import CallAt, RewriteCall, SetArgument
from ampdoctor.model.site import Site


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f()", "f(k=1)"),
        ("f(a)  # why", "f(a, k=1)  # why"),
        ("f(a,)", "f(a, k=1,)"),
        ("f((a), *b)", "f((a), *b, k=1)"),
        ("f(a = 2)", "f(a = 2, k = 1)"),
        ("f(x for x in y)", "f((x for x in y), k=1)"),
        ("f(\n    a,\n    b=2,  # why\n)", "f(\n    a,\n    b=2,  # why\n    k=1,\n)"),
        ("f(\n\ta,\n\tb  # why\n\t# c\n)", "f(\n\ta,\n\tb,  # why\n\tk=1\n\t# c\n)"),
        ("f(\n    a, b\n)", "f(\n    a, b, k=1\n)"),
        ("f(a,\n  b)", "f(a,\n  b,\n  k=1)"),
        ("f(\n    a=[\n        2,\n    ],\n)", "f(\n    a=[\n        2,\n    ],\n    k=1,\n)"),
        ("f(\n    k=2,  # why\n)", "f(\n    k=1,  # why\n)"),
        ("f(old=2)", "f(old=1)"),
        ("f(a, b, 2)", "f(a, b, 1)"),
        ("é = 'ü'; f(k=(2, 3))", "é = 'ü'; f(k=1)"),
        ("f(k=g(  # why\n    2))", "# why\nf(k=1)"),
    ],
)
def test_an_argument_follows_the_layout_of_its_call(folder, before, after):
    folder.write(before)
    position = None if "*" in before else 2
    assert folder.script(SetArgument(folder.call("f("), "k", "1", aliases=("old",), position=position)) == after


@pytest.mark.parametrize(
    ("before", "template", "after"),
    [
        ("y = f(x)", "$call.float()", "y = f(x).float()"),
        ("y = f(a + b)", "$0.float()", "y = (a + b).float()"),
        ("y = f((a + b))", "$0.float()", "y = (a + b).float()"),
        ("y = f(a + b)", "g($0)", "y = g(a + b)"),
        ("y = 2 * f(x)", "$call + 1", "y = 2 * (f(x) + 1)"),
        ("y = (f(x)).z", "$call + 1", "y = (f(x) + 1).z"),
        ("y = f(x)", "$call + 1", "y = f(x) + 1"),
        ("y = f(a +\n      b)", "$0", "y = (a +\n      b)"),
        ("f.step()", "scaler.step($receiver)", "scaler.step(f)"),
        ("f(\n    a,  # why\n    b=1,\n)", "g($arguments)", "g(\n    a,  # why\n    b=1,\n)"),
        ("f(a, b=1,)", "g($arguments, c=2)", "g(a, b=1, c=2)"),
        ("f()", "g($arguments, c=2)", "g(c=2)"),
        ("f(x for x in y)", "g($arguments, 2)", "g((x for x in y), 2)"),
        ("s.m = f(x)", "g($call, $target)", "s.m = g(f(x), s.m)"),
        ("y = f @ w", "$0.float() @ $1.float()", "y = f.float() @ w.float()"),
        ("y = f'{f(x)}'", "$call.float()", "y = f'{f(x).float()}'"),
    ],
)
def test_a_template_has_parentheses_only_where_needed(folder, before, template, after):
    folder.write(before)
    assert folder.script(RewriteCall(folder.call("f"), template)) == after


def test_a_value_builds_on_the_old_one(folder):
    folder.write("y = s.masked_fill(mask, -1e9 * k)\n")
    intent = SetArgument(folder.call("s."), "value", "$value.clamp(min=torch.finfo($receiver.dtype).min)", position=1)
    assert (
        folder.script(intent)
        == "import torch\n\ny = s.masked_fill(mask, (-1e9 * k).clamp(min=torch.finfo(s.dtype).min))\n"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import torch as th\nf()\n", "import torch as th\nth.nn.functional.g(th.half)\n"),
        ("import torch.nn\nf()\n", "import torch.nn\ntorch.nn.functional.g(torch.half)\n"),
        ("from torch import nn\nf()\n", "from torch import nn\nimport torch\nnn.functional.g(torch.half)\n"),
        ("import torch, torch.nn.functional as F\nf()\n", "import torch, torch.nn.functional as F\nF.g(torch.half)\n"),
        ("import torch\nfrom torch import nn\nnn = 1\nf()\n", "import torch\nfrom torch import nn\nnn = 1\n@\n"),
        ('#!/bin/python\n"""Doc."""\n\n# Why.\nf()\n', '#!/bin/python\n"""Doc."""\n\nimport torch\n\n# Why.\n@\n'),
        ("# coding: utf-8\nf()\n", "# coding: utf-8\nimport torch\n\n@\n"),
        (
            "import os\nenv()\nimport peft\nf()\nimport re\n",
            "import os\nenv()\nimport peft\nimport torch\n@\nimport re\n",
        ),
        ("def main():\n    import torch\n    f()\n", "def main():\n    import torch\n    @\n"),
        ("def a():\n    import torch\nf()\n", "import torch\n\ndef a():\n    import torch\n@\n"),
        ("def a():\n    f()\n    import torch\n", "def a():\n    import torch\n\n    @\n    import torch\n"),
        ("import a\nif a.T:\n    import torch\nf()\n", "import a\nimport torch\nif a.T:\n    import torch\n@\n"),
        (
            "try:\n    import torch\nexcept E:\n    torch = None\nf()\n",
            "try:\n    import torch\nexcept E:\n    torch = None\n@\n",
        ),
    ],
)
def test_torch_is_spelled_as_the_file_does(folder, before, after):
    folder.write(before)
    template = "torch.nn.functional.g(torch.half)"
    assert folder.script(RewriteCall(folder.call("f("), template)) == after.replace("@", template)


def test_imports_are_added_once_and_only_if_missing(folder):
    folder.write("from peft import A\n\nf()\ng()\n")
    intents = [RewriteCall(folder.call(name), "A(B($call))", imports=("from peft import A, B",)) for name in "fg"]
    assert folder.script(*intents) == "from peft import A\nfrom peft import B\n\nA(B(f()))\nA(B(g()))\n"


def test_edits_of_one_call_combine(folder):
    folder.write("m = f(g(x), fp16=True)\n")
    outer = folder.call("f(")
    assert (
        folder.script(
            RewriteCall(outer, "h($arguments).cpu()"),
            RewriteCall(folder.call("g("), "$call.float()"),
            SetArgument(outer, "fp16", "False"),
            SetArgument(outer, "bf16", "True"),
        )
        == "m = h(g(x).float(), fp16=False, bf16=True).cpu()\n"
    )


def test_without_a_span_the_names_pick_the_call(folder):
    folder.write("from a import Model as M\nm = M(\n    x,\n).to(d)\nn = M().to(d)\n")
    intents = [
        SetArgument(CallAt(Site(path="train.py", line=line), (name,)), "k", "1")
        for line, name in [(4, "to"), (5, "Model")]
    ]
    assert folder.script(*intents) == "from a import Model as M\nm = M(\n    x,\n).to(d, k=1)\nn = M(k=1).to(d)\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="frames have no spans")
def test_spans_as_the_interpreter_reports_them(folder):
    sites = []

    class Spy:
        def note(self, *_):
            frame = sys._getframe(1)
            first, last, start, end = list(frame.f_code.co_positions())[frame.f_lasti // 2]
            sites.append(Site(path="train.py", line=frame.f_lineno, span=(first, start, last, end)))
            return self

        __enter__ = note

        def __exit__(self, *_):
            pass

    code = "\ufeffé = spy.note('ü').note()\n(\n    spy\n    .note()\n)\nwith Spy():\n    pass\n"
    exec(compile(folder.write(code.encode()).read_bytes(), "train.py", "exec"), {"spy": Spy(), "Spy": Spy})
    assert (
        folder.script(*(SetArgument(CallAt(site), "k", str(number)) for number, site in enumerate(sites)))
        == "\ufeffé = spy.note('ü', k=0).note(k=1)\n(\n    spy\n    .note(k=2)\n)\nwith Spy(k=3):\n    pass\n"
    )


@pytest.mark.parametrize(
    ("code", "intent", "reason"),
    [
        ("f(k=1)", lambda at: SetArgument(at, "k", "1"), "would change nothing"),
        ("f(*a)", lambda at: SetArgument(at, "k", "1", position=0), r"among its `\*` arguments"),
        ("f()", lambda at: SetArgument(at, "k", "$value + 1"), "does not spell out"),
        ("f()", lambda at: RewriteCall(at, "$receiver.g()"), "not written as a method call"),
        ("f(a=1)", lambda at: RewriteCall(at, "g($0)"), "argument 1 by position"),
        ("f()", lambda at: RewriteCall(at, "g($target)"), "does not assign"),
        ("f(k=1)", lambda at: RewriteCall(at, "g($arguments, k=2)"), "keyword argument repeated"),
        ("f(); torch = 1", lambda at: RewriteCall(at, "torch.g()"), "uses that name for another thing"),
        ("f()", lambda at: RewriteCall(CallAt(at.site, ("g",)), "h()"), "train.py:1 has no call of g"),
        ("f(g())", lambda at: RewriteCall(CallAt(Site(path="train.py", line=1)), "h()"), "more than one call"),
        ("f()", lambda at: RewriteCall(CallAt(Site(path="train.py", line=9)), "h()"), "has no line 9"),
        ("f()", lambda at: RewriteCall(CallAt(Site(path="<string>", line=1)), "h()"), "not a file on disk"),
    ],
)
def test_a_refusal_names_its_reason(folder, code, intent, reason):
    folder.write(code)
    with pytest.raises(NoSafeEdit, match=reason):
        folder.script(intent(folder.call("f(")))
