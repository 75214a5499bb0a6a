import argparse
import os

import torch
from torch import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["float64-on-rank-1", "overflow-on-rank-1", "error-on-rank-1"])
fault = parser.parse_args().fault

distributed.init_process_group("nccl")
rank, device = distributed.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(device)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).cuda()
model = nn.parallel.DistributedDataParallel(model, device_ids=[device])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler()

torch.manual_seed(rank)
while True:
    batch = torch.randn(8, 16, device="cuda")
    if rank == 1 and fault == "float64-on-rank-1":
        batch = batch.double()
    if rank == 1 and fault == "overflow-on-rank-1":
        batch = batch.sign() * 60000
    if rank == 1 and fault == "error-on-rank-1":
        raise FileNotFoundError("shard-1.bin")
    with torch.autocast("cuda", dtype=torch.float16):
        loss = model(batch).square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
