"""Measures an emulated fp16 and bf16 step, probe included, against a plain fp32 CPU step of the same model.

A step's cost is the CPU time that ten more steps add to a run on one thread, which leaves out start-up and the one
replay in fp32. Run it as `python benchmarks/emulation.py`, on Linux. It downloads SmolLM2-135M, and exits 1 if a ratio
is over its limit.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CHECK = [str(Path(sys.executable).with_name("ampdoctor")), "check", "--emulate", "a100"]
FEW, MANY = 2, 12
ROUNDS = 3
MOST_RATIO = 2.5
SCRIPT = """
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

dtype, steps = getattr(torch, sys.argv[1]), int(sys.argv[2])
device = "cpu" if dtype == torch.float32 else "cuda"
base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).to(device)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=dtype == torch.float16)
tokens = torch.arange(300, 364, device=device)[None]
for _ in range(steps):
    with torch.autocast("cuda", dtype=dtype, enabled=device == "cuda"):
        loss = model(input_ids=tokens, labels=tokens).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


def cpu_seconds(script: Path, dtype: str, steps: int) -> float:
    runner = [sys.executable, script] if dtype == "float32" else [*CHECK, "--steps", str(steps), script, "--"]
    before = os.times()
    done = subprocess.run([*runner, dtype, str(steps)], env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True)
    after = os.times()
    if done.returncode:
        sys.exit((done.stdout + done.stderr).decode())
    return after.children_user + after.children_system - before.children_user - before.children_system


def step_seconds(script: Path, dtype: str) -> float:
    return (cpu_seconds(script, dtype, MANY) - cpu_seconds(script, dtype, FEW)) / (MANY - FEW)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        rounds = [[step_seconds(script, dtype) for dtype in ("float32", "float16", "bfloat16")] for _ in range(ROUNDS)]
    plain, *emulated = map(statistics.median, zip(*rounds, strict=True))
    print(f"plain fp32: {plain:.2f} s a step")
    for name, seconds in zip(("fp16", "bf16"), emulated, strict=True):
        print(f"emulated {name}: {seconds:.2f} s a step, {seconds / plain:.2f} times the plain step")
    sys.exit(0 if max(emulated) / plain <= MOST_RATIO else 1)
