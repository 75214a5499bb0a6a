import sys

import torch
from torch import distributed, multiprocessing, nn


def train(rank, port):
    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        batch = torch.randn(2, 4, dtype=torch.float64 if rank == 1 and "broken" in sys.argv else torch.float32)
        model(batch).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    multiprocessing.spawn(train, args=(sys.argv[1],), nprocs=2)
