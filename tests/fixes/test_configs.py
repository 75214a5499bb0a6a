import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ampdoctor.fixes.errors import NoSafeEdit
from ampdoctor.fixes.workspace import Workspace
from ampdoctor.model.intents import CallAt, InsertStatements, SetArgument, SetConfigKey
from ampdoctor.model.site import Site


@pytest.mark.parametrize(
    ("name", "before", "key", "value", "after"),
    [
        ("c.yaml", "# top\na:   true   # why\nb: 1", "a", False, "# top\na:   false   # why\nb: 1"),
        ("c.yaml", "\ufeffa: 'é'\r\nb: 1\r\n", "c", 1e-8, "\ufeffa: 'é'\r\nb: 1\r\nc: 1.0e-08\r\n"),
        ("c.yaml", "a: 'x'\nb: 1", "a", "y", "a: 'y'\nb: 1"),
        ("c.yaml", "a: 1", "b", "no", 'a: 1\nb: "no"'),
        ("c.yaml", "a:  # why\nb: 1\n", "a", 2, "a: 2  # why\nb: 1\n"),
        (
            "c.yaml",
            "a:\n    b: 1  # why\n\n# next\nd: 1\n",
            "a.c",
            2,
            "a:\n    b: 1  # why\n    c: 2\n\n# next\nd: 1\n",
        ),
        ("c.yaml", "a:\n    b:\n    - 1\n", "c.d", 2, "a:\n    b:\n    - 1\nc:\n    d: 2\n"),
        ("c.yaml", "a: |\n  text\n\n", "b", 2, "a: |\n  text\nb: 2\n\n"),
        ("c.yaml", "a: {b: 1}\n", "a.c", None, "a: {b: 1, c: null}\n"),
        ("c.yaml", "a: &x 1\nb: *x\n", "b", 2, "a: &x 1\nb: 2\n"),
        ("c.yaml", "a: &x {k: 1}\nb:\n  <<: *x\n", "b.k", 2, "a: &x {k: 1}\nb:\n  <<: *x\n  k: 2\n"),
        ("c.json", '{\n\t"a": {"b": "auto"}\n}', "a.b", True, '{\n\t"a": {"b": true}\n}'),
        ("c.json", '\ufeff{\r\n  "a": 1e3\r\n}\r\n', "b.c", 1, '\ufeff{\r\n  "a": 1e3,\r\n  "b": {"c": 1}\r\n}\r\n'),
        ("c.json", '{"a": {}}', "a.b", "x", '{"a": {"b": "x"}}'),
        ("c.json", '{"a": 1}', "a", True, '{"a": true}'),
    ],
)
def test_only_the_key_changes(folder, name, before, key, value, after):
    folder.write(before.encode(), name)
    assert folder.edited(SetConfigKey(name, tuple(key.split(".")), value)) == {name: after}


def test_a_recipe_takes_python_values_as_settings(folder):
    folder.write("torch_dtype: float16  # why\nfp16: true\n", "r.yaml")
    at = CallAt(Site(path="r.yaml", line=1))
    assert folder.edited(
        SetArgument(at, "dtype", "torch.float32", aliases=("torch_dtype",)),
        SetArgument(at, "fp16", "True"),
        SetArgument(at, "kwargs", "{'use_reentrant': False}"),
    ) == {"r.yaml": "torch_dtype: float32  # why\nfp16: true\nkwargs: {use_reentrant: false}\n"}


@pytest.mark.parametrize(
    ("text", "intent", "reason"),
    [
        ("a: &x {b: 1}\nc: *x\n", SetConfigKey("c.yaml", ("a", "b"), 2), "anchor"),
        ("a: 1\n", SetConfigKey("c.yaml", ("a", "b"), 2), "`a` in c.yaml is not a mapping"),
        ("a: [\n", SetConfigKey("c.yaml", ("a",), 2), "does not parse"),
        ("a: 1\n", SetConfigKey("d.yaml", ("a",), 2), "not a file"),
        ("a: 1\n", InsertStatements(Site(path="c.yaml", line=1), "f()"), "holds only settings"),
        ("a: 1\n", SetArgument(CallAt(Site(path="c.yaml", line=1)), "a", "f()"), "code that c.yaml cannot hold"),
    ],
)
def test_a_refusal_names_its_reason(folder, text, intent, reason):
    folder.write(text, "c.yaml")
    with pytest.raises(NoSafeEdit, match=reason):
        folder.edited(intent)


SCALARS = st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.text("ab1:# é-\n😀", max_size=4)
SECTIONS = st.dictionaries(st.sampled_from("abc"), SCALARS | st.lists(SCALARS, max_size=2))
WRITERS = [
    ("c.json", json.dumps),
    ("c.json", lambda data: json.dumps(data, indent=1, ensure_ascii=False)),
    ("c.yaml", lambda data: yaml.safe_dump(data, allow_unicode=True)),
    ("c.yaml", lambda data: yaml.safe_dump(data, default_flow_style=True)),
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from("xy"), SECTIONS), SCALARS, st.sampled_from(WRITERS))
def test_the_scripts_own_loader_reads_the_new_value(tmp_path_factory, data, value, writer):
    name, dump = writer
    cwd = tmp_path_factory.getbasetemp()
    (cwd / name).write_bytes(dump(data).encode())
    intents = [SetConfigKey(name, ("x", "a"), value), SetConfigKey(name, ("z",), 1)]
    (change,) = Workspace.open(name, cwd).apply(intents).changes()
    load = json.loads if name == "c.json" else yaml.safe_load
    assert load(change.after) == {**data, "x": {**data.get("x", {}), "a": value}, "z": 1}
