import os
import sys

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

flags = set(sys.argv[1:])
distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dtype = torch.float16 if "fp16" in flags else torch.bfloat16

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.Linear(64, 2)).cuda()
if "mixed" in flags:
    model = model.to(torch.bfloat16)
    model[1].to(torch.float32)
if "head-only" in flags:
    model[:4].requires_grad_(False)
if "fully_shard" in flags:
    for module in (model[3], model):
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=dtype))
else:
    policy = fsdp.MixedPrecision(param_dtype=dtype)
    model = fsdp.FullyShardedDataParallel(model, mixed_precision=policy, use_orig_params="flat" not in flags)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = ShardedGradScaler(enabled=dtype is torch.float16)

while True:
    loss = model(torch.randn(8, 16, device="cuda")).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
