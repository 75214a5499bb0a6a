"""One real check of an 80-layer model, and reports that are derived from it."""

from dataclasses import replace

import pytest

from ampdoctor.model.finding import Fix, Label
from ampdoctor.model.job import Job
from ampdoctor.model.options import Options
from ampdoctor.model.plan import Plan
from ampdoctor.model.report import Verdict
from ampdoctor.model.site import Site
from ampdoctor.workflows.check import check

DEEP = """\
import torch
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.proj = nn.LayerNorm(8), nn.Linear(8, 8)
        self.proj.weight.data *= gain

    def forward(self, x):
        return x + self.proj(self.norm(x))


model = nn.Sequential()
model.layers = nn.Sequential(*(Block(1.08**depth) for depth in range(80)))
model.norm, model.head = nn.LayerNorm(8), nn.Linear(8, 4)
model.layers[:8].requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=1024)
for _ in range(5):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(torch.randn(4, 8)), torch.arange(4))
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


@pytest.fixture(scope="session")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository").resolve()
    (folder / ".git").mkdir()
    (folder / "jobs").mkdir()
    (folder / "jobs/train.py").write_text(DEEP)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "jobs")
        return folder / "jobs", check(Job(target="train.py", plan=Plan(device="cpu")), Options(verify=False))


@pytest.fixture
def failed(checked, monkeypatch):
    """It clips before unscaling, on line 27 of `jobs/train.py`. The working folder is `jobs`."""
    folder, report = checked
    monkeypatch.chdir(folder)
    assert report.findings[0].rule == "clip-before-unscale"
    return replace(report, findings=report.findings[:1])


@pytest.fixture
def inconclusive(failed):
    return replace(failed, findings=(), verdict=Verdict.INCONCLUSIVE, trained=False, doubt="The script timed out.")


@pytest.fixture
def with_text(failed):
    """Makes a report that has this text wherever a user's text can stand."""

    def make(text):
        label = Label(Site(path=f"{text}.py".replace("\0", ""), line=3), text, code=text)
        fixes = (
            Fix(text, diff=f"+{text}\n", command=text, outcome=text),
            Fix(text, detail=f"{text}\n    {text}"),
        )
        finding = replace(
            failed.findings[0], message=text, labels=(label,), evidence=(text,), fixes=fixes, avoid=(text,)
        )
        trace = failed.run.trace
        trace = replace(trace, ops=(), replays=(), parameters=(replace(trace.parameters[0], name=f"{text}.weight"),))
        return replace(
            failed,
            job=replace(failed.job, target=text.replace("\0", "")),
            run=replace(failed.run, output=text, trace=trace),
            findings=(finding,),
            doubt=text,
            changes=(text,),
        )

    return make
