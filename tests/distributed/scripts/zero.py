import argparse

import deepspeed
import torch
from torch import nn

# On a CPU it would spend over a minute compiling a shortcut past gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.add_argument("--singular", action="store_true")
arguments = deepspeed.add_config_arguments(parser).parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 2))
groups = [{"params": list(model[:2].parameters())}, {"params": list(model[2:].parameters()), "weight_decay": 0.0}]
engine, *_ = deepspeed.initialize(args=arguments, model=model, model_parameters=groups)

while True:
    output = engine(torch.randn(4, 16, device=engine.device, dtype=model[0].weight.dtype))
    if arguments.singular:
        output = output + (output - output).sqrt()
    engine.backward(output.float().square().mean() * 8)
    engine.step()
