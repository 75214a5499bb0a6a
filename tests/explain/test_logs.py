"""Failures that raise nothing."""

import json

import pytest

from ampdoctor.workflows.explain import explain

NAN = float("nan")


def trainer_log(*steps, more=""):
    rows = [step if isinstance(step, tuple) else (step, None) for step in steps]
    return "\n".join(
        f"{{'loss': {loss}, " + ("" if norm is None else f"'grad_norm': {norm}, ") + f"{more}'epoch': {number / 10}}}"
        for number, (loss, norm) in enumerate(rows)
    )


def deepspeed_log(top, steps):
    line = "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {}, reducing to {}\n"
    return "".join(line.format(top >> step, top >> step + 1) for step in range(steps))


def apex_log(top, steps):
    line = "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {}\n"
    return "".join(line.format(top / 2**step) for step in range(steps))


SCHEDULER = "lr_scheduler.py:1: UserWarning: Detected call of `lr_scheduler.step()` before `optimizer.step()`.\n"
NO_INPUT_GRADS = "checkpoint.py:87: UserWarning: None of the inputs have requires_grad=True. Gradients will be None\n"
TABLE = "Epoch\tTraining Loss\tValidation Loss\n1\tNo log\t{}\n2\t{}\t{}\n"
STATE = {"log_history": [{"epoch": 0.1, "grad_norm": 2.0, "loss": 2.5}, {"epoch": 0.2, "grad_norm": NAN, "loss": 0.0}]}
LOGS = [
    ("nonfinite-loss", trainer_log((2.1, 1.2), (0.0, NAN), (0.0, NAN))),
    ("nonfinite-loss", trainer_log(("'2.1'", "'1.2'"), ("'0'", "'nan'"))),
    ("nonfinite-loss", trainer_log((2.1, 1.41421), (0.0, 1.41421), (0.0, 1.41421))),
    ("nonfinite-loss", trainer_log((0.0, NAN), (0.0, NAN), more="'reward': 0.5, ")),
    ("nonfinite-loss", trainer_log(2.1, 0.0, 0.0) + "\nLast week I had loss 1.9 here."),
    ("nonfinite-loss", "--bf16 --model t5-large\n" + trainer_log(NAN, NAN)),
    ("nonfinite-loss", trainer_log((2.0, 1.0), (2.0, NAN), (2.0, NAN), (2.0, NAN))),
    ("nonfinite-loss", TABLE.format("nan", "0.000000", "nan")),
    ("nonfinite-loss", "| Step | Training Loss |\n|---|---|\n| 10 | 1.52 |\n| 20 | 0.000000 |\n| 30 | 0.000000 |"),
    ("nonfinite-loss", json.dumps(STATE, indent=2)),
    ("nonfinite-loss", json.dumps(STATE)),
    ("nonfinite-loss", "\n".join(map(json.dumps, STATE["log_history"]))),
    ("nonfinite-loss", "Epoch 3:  40%|████  | 4/10 [00:01<00:01, 3.1it/s, v_num=2, train_loss_step=nan.0]"),
    ("nonfinite-loss", "Step Training Loss Validation Loss 10 2.100000 2.0 20 0.000000 nan"),
    ("nonfinite-loss", "Step\nTraining Loss\n10\n2.100000\n20\n0.000000\n30\n0.000000"),
    ("nonfinite-loss", "  Epoch  GPU_mem  box_loss  cls_loss\n  1/100  2.1G  nan  nan"),
    ("nonfinite-loss", "***** eval metrics *****\n  eval_loss               =        nan"),
    ("all-labels-masked", trainer_log((1.3, 1.0), (0.0, 0.0), (1.2, 1.0))),
    ("fp16-forward-overflow", "flan-t5-base with fp16\n" + trainer_log(0.0)),
    ("loss-scale-collapse", "Grad overflow on iteration 5\nUsing dynamic loss scale of 1"),
    ("nonfinite-loss", "my loss becomes NaN after an hour"),
    ("nonfinite-loss", "Loss is nan, stopping training"),
    ("fp16-forward-overflow", "google/mt5-small, fp16=True\n" + TABLE.format("nan", "0.000000", "nan")),
    ("fp16-forward-overflow", "With fp16 I get this, and it is fine in fp32:\n" + trainer_log(2.0, 1.9, NAN)),
    ("fp16-adam-underflow", "model.half()\nopt = Adam(model.parameters())\nstep 0 loss 2.31\nstep 1 loss nan"),
    (
        "fp16-adam-underflow",
        "Adam\ntensor(1.2, dtype=torch.float16, grad_fn=<MseLossBackward0>)\n"
        "tensor(nan, dtype=torch.float16, grad_fn=<MseLossBackward0>)",
    ),
    ("all-labels-masked", trainer_log((0.0, 0.0), (0.0, 0.0))),
    ("all-labels-masked", "fp16=True\n" + trainer_log((NAN, 0.0))),
    ("all-labels-masked", TABLE.format("nan", "1.52", "nan")),
    ("int8-instability", "load_in_8bit=True\n" + trainer_log(812.4, 2310099.2, 0.0, 0.0)),
    ("loss-scale-collapse", deepspeed_log(256, 8)),
    ("loss-scale-collapse", deepspeed_log(65536, 12)),
    ("loss-scale-collapse", apex_log(1e-300, 4)),
    ("loss-scale-collapse", "".join(f"step {step} loss=2.3 scale={2.0 ** (16 - 3 * step)}\n" for step in range(8))),
    ("loss-scale-collapse", "fp16=True\n" + trainer_log(*[(2.0, NAN)] * 12)),
    ("scaler-calibrating", deepspeed_log(2**32, 17) + trainer_log(2.0, 1.8)),
    ("scaler-calibrating", apex_log(32768.0, 3)),
    ("scaler-calibrating", trainer_log((2.2, NAN), (2.1, "inf"), (2.0, 3.1), (1.8, 2.2))),
    ("scaler-calibrating", SCHEDULER),
    ("autocast-spans-steps", 'with torch.autocast("cuda"):\n    trainer.train()\n' + trainer_log(13.7, 13.7, 13.7)),
    ("nothing-trainable", "trainable params: 0 || all params: 124,439,808 || trainable%: 0.0"),
    ("checkpointing-blocks-grads", NO_INPUT_GRADS + trainer_log((2.0, 0.0), (2.1, 0.0), (2.0, 0.0))),
    ("fp16-unsupported-device", "UserWarning: torch.cuda.amp.GradScaler is enabled, but CUDA is not available."),
    ("bnb-compute-dtype", "Input type into Linear4bit is torch.float16, but bnb_4bit_compute_type=torch.float32"),
    ("deprecated-amp-api", "FutureWarning: `torch.cuda.amp.custom_fwd(args...)` is deprecated. Please use"),
    ("flash-attention-needs-half", "Flash Attention 2.0 only supports torch.float16 and torch.bfloat16 dtypes, but"),
]
HEALTHY = [
    trainer_log((2.0, 1.1), (1.5, 0.9), (1.2, 1.0)),
    trainer_log((0.0, 0.31), (0.0, 0.28), more="'reward': 0.5, 'reward_std': 0.1, "),
    trainer_log((0.0, 0.0), (0.0, 0.0), more="'reward': 0.0, 'reward_std': 0.0, "),
    trainer_log((0.0, 0.31), (0.0, 0.28)),
    "step 1 loss 0.52\nstep 2 loss 0.03\nstep 3 loss 0.00\nstep 4 loss 0.00",
    trainer_log(1.2) + "\n{'train_runtime': 0.01, 'train_loss': 0.0}",
    trainer_log(0.3, 0.01, 0.0001, 0.0, 0.0),
    trainer_log(2.0, 1.8, more="'aux_loss': 0.0, "),
    "--bf16 True\n" + SCHEDULER,
    'with torch.autocast("cuda"):\n    trainer.train()\n' + trainer_log(13.7, 9.0, 5.3),
    "total_loss = 0\nbest_loss = inf\nval_loss = 0.0\nrunning_loss = 0.0",
    '{"fp16": {"enabled": true, "loss_scale": 0, "loss_scale_window": 1000, "min_loss_scale": 1}}',
    "fp16=True, guidance_scale=16, lr_scale=1\n" + trainer_log(2.0, 1.9),
    "trainable params: 0.5M || all params: 124M\nNon-trainable params: 0",
    "Epoch 0:   0%|  | 0/500 [00:00<?, ?it/s, loss=nan, v_num=0]\nEpoch 0:  9%|  | 45/500 [00:09, loss=2.1, v_num=0]",
    "With fp16 there is no NaN, it is only slow.",
    TABLE.format("1.7", "1.52", "1.6"),
]


@pytest.mark.parametrize(("rule", "log"), LOGS, ids=range(len(LOGS)))
def test_a_log_names_its_rule(rule, log):
    assert explain(log).findings[0].rule == rule


@pytest.mark.parametrize("log", HEALTHY, ids=range(len(HEALTHY)))
def test_a_healthy_log_has_no_finding(log):
    assert not explain(log).findings


def test_a_log_that_is_newest_first_is_turned_round():
    log = trainer_log(2.4, 2.1, 0.0, 0.0)
    assert explain("\n".join(reversed(log.splitlines()))).findings[0].rule == "nonfinite-loss"


def test_the_checkpoint_warning_is_harmless_in_a_reference_pass():
    log = NO_INPUT_GRADS + trainer_log((0.69, 4.0), (0.61, 3.2), more="'rewards/chosen': 0.1, ")
    assert explain(log).findings[0].severity == "note"


def test_several_causes_are_ranked_and_told_apart():
    explanation = explain("fp16=True\n" + trainer_log(2.0, NAN))
    assert [lead.finding.rule for lead in explanation.candidates][:2] == ["nonfinite-loss", "fp16-forward-overflow"]
    assert all(lead.tell for lead in explanation.candidates)
    assert explanation.next_command.startswith("ampdoctor check ")
