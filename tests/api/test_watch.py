import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import ampdoctor


class Training:
    """Everything is built before the watch begins, as in a notebook."""

    def __init__(self, weights=torch.float32, unscales=True):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.GELU(), nn.Linear(16, 1)).to(weights)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        self.region = torch.autocast("cpu", dtype=torch.float16)
        self.unscales = unscales
        self.losses, self.probed = [], []

    def run(self, steps):
        for _ in range(steps):
            with self.region:
                loss = self.model(torch.randn(4, 8)).float().square().mean()
            self.probed.append(bool(_get_current_dispatch_mode_stack()))
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            if self.unscales:
                self.scaler.unscale_(self.optimizer)
            clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.losses.append(loss.item())


def hooked_things():
    return (
        nn.Module._call_impl,
        torch.autograd.backward,
        torch.autocast.__enter__,
        torch.amp.GradScaler.step,
        clip_grad_norm_,
        len(optimizers._global_optimizer_post_hooks),
        _get_current_dispatch_mode_stack(),
        [finder for finder in sys.meta_path if "ampdoctor" in type(finder).__module__],
    )


@pytest.fixture(autouse=True)
def leaves_no_hook():
    before = hooked_things()
    yield
    assert hooked_things() == before


def test_a_healthy_run_goes_on_unhooked_with_the_same_results(capsys):
    plain = Training()
    plain.run(20)
    watched = Training()
    with ampdoctor.watch() as watch:
        watched.run(20)

    run = watch.report.as_dict()["run"]
    assert (watch.report.verdict, run["precision_used"]) == ("pass", "fp16 autocast with GradScaler")
    seen = run["updates"] + run["skipped"]
    assert run["skipped"] and watched.probed == [True] * seen + [False] * (20 - seen)
    assert (watched.losses, watched.scaler.get_scale()) == (plain.losses, plain.scaler.get_scale())
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
    assert not any(weight._backward_hooks for weight in watched.model.parameters())
    assert capsys.readouterr().err.count("pass: ") == 1


def test_a_silent_fault_stops_the_run(capsys):
    training = Training(unscales=False)
    with pytest.raises(ampdoctor.PrecisionError, match="clip-before-unscale") as raised, ampdoctor.watch():
        training.run(50)
    assert len(training.losses) < 15
    assert raised.value.report.findings[0].locations[0].path.endswith("test_watch.py")
    assert "error[clip-before-unscale]" in capsys.readouterr().err


def test_a_crash_is_explained_and_chained():
    training = Training(torch.float16)
    with pytest.raises(ampdoctor.PrecisionError, match="fp16-params-with-scaler") as raised, ampdoctor.watch():
        training.run(3)
    assert "unscale FP16" in str(raised.value.__cause__)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_any_other_exception_passes_through_in_silence(error, capsys):
    with pytest.raises(error), ampdoctor.watch():
        raise error
    assert not capsys.readouterr().err


def test_a_block_that_does_not_train_is_no_pass():
    with ampdoctor.watch() as watch, pytest.raises(ampdoctor.InputError, match="nested"):
        ampdoctor.watch().__enter__()
    assert watch.report.verdict == "inconclusive"


def test_a_trainer_that_was_built_before(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=8))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 32, (64, 8))]
    arguments = TrainingArguments(str(tmp_path), bf16=True, use_cpu=True, max_steps=6, save_strategy="no", report_to=[])
    trainer = Trainer(model=model, args=arguments, train_dataset=rows)
    with ampdoctor.watch() as watch:
        trainer.train()
    assert (watch.report.verdict, watch.report.as_dict()["run"]["precision_asked"]) == ("pass", "bf16")
    assert trainer.state.global_step == 6


def test_under_check_it_stands_aside(project, check_json):
    source = """
        import ampdoctor
        import torch

        with ampdoctor.watch():
            torch.nn.Linear(4, 1).half()(torch.ones(2, 4))
    """
    code, report = check_json(project(source), "--device", "cpu", "--no-verify")
    assert (code, report["findings"][0]["rule"]) == (1, "forward-dtype-mismatch")
