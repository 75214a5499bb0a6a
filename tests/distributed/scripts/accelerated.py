import sys

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator(mixed_precision=sys.argv[1] if len(sys.argv) > 1 else None)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
if len(sys.argv) == 1:
    model = model.half()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer = accelerator.prepare(model, optimizer)

while True:
    accelerator.backward(model(torch.randn(8, 16, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
