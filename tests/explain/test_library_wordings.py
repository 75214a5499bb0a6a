"""The installed libraries still say what the rules listen for."""

import ast
import traceback
from importlib.util import find_spec
from pathlib import Path

import pytest

from ampdoctor.workflows.explain import explain

# Each file should hold at least this many messages that name the rule.
SOURCES = {
    "torch/amp/grad_scaler.py": {
        "fp16-params-with-scaler": 1,
        "scaler-call-order": 5,
        "optimizer-without-grads": 2,
        "fp16-unsupported-device": 1,
    },
    "torch/amp/autocast_mode.py": {"bf16-unsupported-gpu": 1, "fp16-unsupported-device": 1},
    "torch/cuda/amp/autocast_mode.py": {"deprecated-amp-api": 3},
    "torch/cuda/amp/grad_scaler.py": {"deprecated-amp-api": 1},
    "torch/optim/lr_scheduler.py": {"scaler-calibrating": 1},
    "torch/utils/checkpoint.py": {"checkpointing-blocks-grads": 1},
    "torch/distributed/fsdp/_flat_param.py": {"fsdp-mixed-dtypes": 2},
    "torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py": {"fsdp-mixed-dtypes": 1},
    "torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py": {"fsdp-mixed-dtypes": 1},
    "transformers/training_args.py": {
        "bf16-unsupported-gpu": 1,
        "tf32-unsupported": 1,
        "conflicting-precision-settings": 1,
    },
    "transformers/trainer_utils.py": {"quantized-without-adapters": 2},
    "transformers/modeling_utils.py": {"quantized-model-cast": 3, "flash-attention-needs-half": 1},
    "transformers/modeling_flash_attention_utils.py": {"flash-attention-needs-half": 1},
    "accelerate/accelerator.py": {"bf16-unsupported-gpu": 1, "fp16-unsupported-device": 1},
    "accelerate/utils/dataclasses.py": {"conflicting-precision-settings": 1},
    "bitsandbytes/autograd/_functions.py": {"int8-cast-warning": 1},
    "bitsandbytes/nn/modules.py": {"bnb-compute-dtype": 1},
    "lightning/pytorch/plugins/precision/amp.py": {"fused-optimizer-clipping": 2},
    "deepspeed/runtime/engine.py": {"bf16-unsupported-gpu": 1, "fp16-unsupported-device": 1},
    "deepspeed/runtime/config.py": {"conflicting-precision-settings": 1},
    "deepspeed/runtime/fp16/loss_scaler.py": {"loss-scale-collapse": 1},
}
# What torch raises from C++, and from Python with values that the rules read.
FAILING_CODE = [
    ("forward-dtype-mismatch", "nn.Linear(2, 2)(half)"),
    ("forward-dtype-mismatch", "nn.Linear(2, 2, bias=False)(half)"),
    ("forward-dtype-mismatch", "nn.Conv1d(2, 2, 1)(half)"),
    ("forward-dtype-mismatch", "nn.LayerNorm(2).bfloat16()(full)"),
    ("forward-dtype-mismatch", "nn.LSTM(2, 2)(half)"),
    ("forward-dtype-mismatch", "full @ half[0]"),
    ("float64-input", "nn.Linear(2, 2)(full.double())"),
    ("attention-dtype-mismatch", "F.scaled_dot_product_attention(full, full, half)"),
    ("attention-dtype-mismatch", "F.scaled_dot_product_attention(full, full, full, half)"),
    ("indexed-write-dtype-mismatch", "full[torch.arange(2)] = half"),
    ("indexed-write-dtype-mismatch", "full.masked_scatter(full >= 0, half)"),
    ("indexed-write-dtype-mismatch", "full.index_add_(0, torch.arange(2), half)"),
    ("loss-target-dtype-mismatch", "F.binary_cross_entropy(full, half)"),
    ("missing-half-kernel", "torch.fft.rfft(half)"),
    ("missing-half-kernel", "torch.linalg.inv(half)"),
    ("half-constant-overflow", "full.half().masked_fill(full >= 0, -1e9)"),
    ("bf16-to-numpy", "half.numpy()"),
    ("quantized-weight-requires-grad", "nn.Parameter(full.to(torch.uint8))"),
    (
        "checkpoint-recompute-dtype",
        "scale = iter([full, half])\n"
        "run = lambda x: x.to(next(scale).dtype).sin().sin()\n"
        "checkpoint(run, full.requires_grad_(), use_reentrant=False).sum().backward()",
    ),
    (None, "nn.Linear(2, 2)(full.long())"),
    (None, "nn.Linear(3, 2)(full)"),
    (None, "F.cross_entropy(full, full[0])"),
]


def messages_in(source):
    """Each string in the source that is long enough to be a message, with `x` for what is formatted into it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and 30 < len(node.value) < 600:
            yield node.value


@pytest.mark.parametrize("path", SOURCES)
def test_messages_in_python_source(path):
    package, _, file = path.partition("/")
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} is not installed")
    source = (Path(spec.origin).parent / file).read_text("utf-8")
    messages = {message for message in messages_in(source) if " " in message}
    named = [finding.rule for message in messages for finding in explain(message).findings[:1]]
    assert {rule: min(count, named.count(rule)) for rule, count in SOURCES[path].items()} == SOURCES[path]


@pytest.mark.parametrize(("rule", "code"), FAILING_CODE)
def test_errors_that_torch_raises(rule, code):
    import torch
    from torch.utils.checkpoint import checkpoint

    full = torch.full((2, 2), 0.5)
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "checkpoint": checkpoint}
    with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
        exec(code, {**names, "full": full, "half": full.bfloat16()})
    findings = explain("".join(traceback.format_exception(raised.value))).findings
    assert (findings[0].rule if findings else None) == rule
