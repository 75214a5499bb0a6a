"""Popular bad advice is fed to the verifier, which must run it and say what is wrong with it."""

import os
import subprocess
from pathlib import Path

import pytest

from ampdoctor.fixes.workspace import Workspace
from ampdoctor.model.errors import InputError
from ampdoctor.model.finding import Fix, FixStatus
from ampdoctor.model.intents import CallAt, InsertStatements, SetArgument, WrapStatement
from ampdoctor.model.job import Job
from ampdoctor.model.options import Options
from ampdoctor.model.plan import Plan
from ampdoctor.model.site import Site
from ampdoctor.runner.run import run_job
from ampdoctor.workflows.check import Observer, check
from ampdoctor.workflows.judging import judge
from ampdoctor.workflows.verifier import Rejected, State, Verifier

FIXTURES = Path(__file__).parents[2] / "fixtures"
HALF_WEIGHTS = """
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(64, 16), torch.nn.Linear(16, 4)).cuda().half()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler()
    for _ in range(20):
        with torch.autocast("cuda"):
            loss = model(torch.randint(0, 64, (8,), device="cuda")).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""
DETACHED = """
    import torch

    model = torch.nn.Linear(4, 1).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        loss = model(torch.randn(2, 4, device="cuda")).square().mean().detach()
        loss.backward()
        optimizer.step()
"""
TRAINER_WITH_A_HALF_LAYER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
    model.transformer.h[0].mlp.c_fc.requires_grad_(False).bfloat16()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 32, (64, 8))]
    trainer = Trainer(model=model, args=TrainingArguments("out", learning_rate=1e-2), train_dataset=rows)
    trainer.train()
"""
JOB = Job(target="train.py", plan=Plan(emulate="a100"))


def site_of(text):
    lines = Path("train.py").read_text().splitlines()
    return Site(path=os.path.abspath("train.py"), line=next(n for n, line in enumerate(lines, 1) if text in line))


def rejection_of(intent):
    def run(job):
        runs.append(job)
        return judge(job, run_job(job), Options())

    runs = []
    start = State(Workspace.open("train.py", os.getcwd()), run(JOB))
    with pytest.raises(Rejected) as rejected:
        Verifier(run, allow_unsafe=True).verify(start, start.report.findings[0], Fix("advice", intents=(intent,)))
    assert len(runs) == 2
    return start.report.findings[0].rule, str(rejected.value)


def test_dropping_the_scaler_with_fp16_adam(project):
    project(HALF_WEIGHTS)
    rule, reason = rejection_of(SetArgument(CallAt(site_of("GradScaler")), "enabled", "False"))
    assert (rule, "it brings error[fp16-adam-underflow]" in reason) == ("fp16-params-with-scaler", True), reason


def test_wrapping_the_trainer_in_autocast(project):
    project(TRAINER_WITH_A_HALF_LAYER)
    rule, reason = rejection_of(WrapStatement(site_of("trainer.train"), 'torch.autocast("cuda", dtype=torch.bfloat16)'))
    assert (rule, "it brings error[autocast-spans-steps]" in reason) == ("forward-dtype-mismatch", True), reason


def test_forcing_a_gradient_on_the_loss(project):
    project(DETACHED)
    rule, reason = rejection_of(InsertStatements(site_of("backward"), "loss.requires_grad = True", before=True))
    assert (rule, reason) == ("optimizer-without-grads", "error[optimizer-without-grads] is still there")


def test_loading_a_trainable_4bit_model_in_fp32(project):
    """bitsandbytes casts each bias back to fp16 in the forward pass."""
    source = (FIXTURES / "fp16-params-with-scaler" / "broken_quantized.py").read_text()
    project(source.replace("LlamaConfig(", "LlamaConfig(attention_bias=True, "))
    rule, reason = rejection_of(SetArgument(CallAt(site_of("quantization_config=")), "dtype", "torch.float32"))
    assert (rule, reason) == ("fp16-params-with-scaler", "error[fp16-params-with-scaler] is still there")


class Runs(Observer):
    def __init__(self):
        self.jobs = []

    def progress(self, activity, job, progress):
        if not any(job is each for each in self.jobs):
            self.jobs.append(job)


def test_a_fix_costs_two_reruns_and_a_pass_none(project):
    project(HALF_WEIGHTS)
    broken, fixed = Runs(), Runs()
    options = Options(gpus=("t4",), wants_patch=True, write=True)
    assert check(Job(target="train.py"), options, broken).findings[0].fixes[0].status is FixStatus.VERIFIED
    assert [job.plan.record_ops for job in broken.jobs] == [True, True, False]
    assert (check(Job(target="train.py"), options, fixed).written, len(fixed.jobs)) == ((), 1)


def test_a_file_that_changes_meanwhile_is_left_alone(project):
    class Editor(Observer):
        def diagnosed(self, report):
            Path("train.py").write_text("# a new idea\n")

    project(HALF_WEIGHTS)
    with pytest.raises(InputError, match="changed"):
        check(Job(target="train.py"), Options(gpus=("t4",), wants_patch=True, write=True), Editor())
    assert Path("train.py").read_text() == "# a new idea\n"


def test_a_second_fault_joins_the_patch(project, run_cli):
    source = HALF_WEIGHTS.replace(
        "        scaler.step", "        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)\n        scaler.step"
    )
    project(
        source.replace(
            "        scaler.update()\n",
            "        scaler.update()\n        print(loss.bfloat16().detach().cpu().numpy())\n",
        )
    )
    before = Path("train.py").read_text()
    done = run_cli("check", "train.py", "--emulate", "t4", "--diff")
    assert (done.returncode, Path("train.py").read_text()) == (1, before)
    subprocess.run(["git", "apply"], input=done.stdout, text=True, check=True)
    assert run_cli("check", "train.py", "--emulate", "t4").returncode == 0
