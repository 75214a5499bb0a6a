import pickle
import subprocess
import sys

import pytest

import ampdoctor

MISMATCH = """
    import torch

    model = torch.nn.Linear(4, 1).half()
    model(torch.ones(2, 4))
"""


def test_check_returns_what_the_json_holds(project, tmp_path):
    report = ampdoctor.check(tmp_path / project(MISMATCH), device="cpu", verify=False)
    (finding,) = report.findings
    assert (report.verdict, report.exit_code, bool(report)) == ("fail", 1, False)
    assert (finding.rule, finding.severity, finding.fixes[0].status) == ("forward-dtype-mismatch", "error", "untried")
    assert {place.line for place in finding.locations} == {3, 4}
    assert report.as_dict()["findings"][0]["message"] == finding.message
    assert "error[forward-dtype-mismatch]" in str(report) and report.render("html").startswith("<!")
    assert pickle.loads(pickle.dumps(ampdoctor.PrecisionError(report))).report.findings == report.findings


def test_check_reads_the_settings_and_arguments_win(project):
    project("timeout = 0.5", "ampdoctor.toml")
    project("import time; time.sleep(3)")
    assert "still running after 0.5 s" in ampdoctor.check("train.py").reason
    assert "still running after 0.7 s" in ampdoctor.check("train.py", timeout=0.7).reason


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"target": "missing.py"}, "missing.py"),
        ({"arguments": "--lr 1"}, "a list of words"),
        ({"device": "gpu"}, "auto, cuda, cpu"),
        ({"emulate": "t5"}, "no GPU named 't5'"),
        ({"emulate": "t4", "device": "cpu"}, "exclude each other"),
        ({"ignore": ["fp16-headrom"]}, "did you mean fp16-headroom"),
        ({"steps": 0}, "above 0"),
        ({"target": "recipe.yaml", "arguments": ["fp16=true"]}, "only pairs"),
    ],
)
def test_bad_arguments_are_refused(project, given, complaint):
    with pytest.raises(ampdoctor.InputError, match=complaint):
        ampdoctor.check(**{"target": project(MISMATCH), **given})


def test_explain():
    report = ampdoctor.explain("ValueError: Attempting to unscale FP16 gradients.")
    assert [finding.rule for finding in report.findings] == ["fp16-params-with-scaler"]
    assert "Likely cause" in str(report)
    assert ampdoctor.explain("KeyError: 'labels'").findings == ()
    with pytest.raises(ampdoctor.InputError):
        ampdoctor.explain("  ")


def test_every_public_name_loads_without_torch():
    code = "import sys; from ampdoctor import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_extension_explains_only_precision_errors():
    code = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("%load_ext ampdoctor")
shell.run_cell("{}['labels']")
print("NEXT")
failing = "import torch; torch.nn.Linear(4, 1).half()(torch.ones(2, 4))"
shell.run_cell(failing)
print("NEXT")
shell.run_cell("%unload_ext ampdoctor")
shell.run_cell(failing)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    unrelated, explained, unloaded = done.stdout.split("NEXT")
    assert "KeyError" in unrelated and "ampdoctor:" not in unrelated
    assert explained.index("RuntimeError") < explained.index("error[forward-dtype-mismatch]")
    assert "RuntimeError" in unloaded and "ampdoctor:" not in unloaded
