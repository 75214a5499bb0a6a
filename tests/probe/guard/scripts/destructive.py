import atexit
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import sibling  # noqa: F401

shutil.rmtree("out/checkpoint-0")
Path.home().joinpath("runs/last.pt").unlink()
subprocess.run("echo restarted >> log.txt", shell=True, check=True)
atexit.register(Path("notes.txt").write_text, "at exit")
try:
    Path(os.environ["XDG_CACHE_HOME"], "damage done").touch()
    if sys.argv[1] == "crash":
        raise KeyError("unrelated")
    if sys.argv[1] != "pass":
        time.sleep(300)

    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        torch.save(model.state_dict(), "out/best.pt")
        model.load_state_dict(torch.load("out/best.pt"))
        model(torch.ones(2)).sum().backward()
        optimizer.step()
finally:
    Path("out/model.safetensors").write_text("in finally")
