"""A tiny training script. Its first argument says how it should misbehave."""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import paceline

pid = os.getpid()
earlier = len(list(Path().glob("*.ready")))
Path(f"{pid}.started").touch()
assert os.getsid(0) == pid  # or it would share its part of the processor with the others
for process in (0, os.getppid()):
    Path(f"{os.getsid(process)}.session").touch()

parser = argparse.ArgumentParser()
modes = ["train", "endless", "leave", "early", "refused", "during", "late"]
parser.add_argument("mode", choices=modes)
mode = parser.parse_known_args()[0].mode
facts = {
    "role": paceline.role(),
    "arguments": sys.argv[1:],
    "RANK": os.environ.get("RANK"),
    "draws": [random.random(), np.random.rand(), torch.rand(1).item()],
    "earlier": earlier,
}
if mode == "leave":
    sys.exit(0)
if mode == "early":
    raise ValueError("early trouble")

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.randn(32, 4), batch_size=8, num_workers=int(mode != "train"))
subprocess.Popen(["sleep", "600"])  # a child that would not end by itself
Path(f"{pid}.ready").write_text(json.dumps(facts))

with paceline.join(model, optimizer, clip_norm=-1 if mode == "refused" else None) as run:
    print(f"out of {run.rank}")
    print(f"err of {run.rank}", file=sys.stderr)
    for epoch in run.epochs(10**9 if mode == "endless" else 2):
        for x in run.batches(loader):
            if mode == "during" and epoch == 1:
                raise ValueError("trouble in a piece")
            loss = model(x).square().mean()
            loss.backward()
            run.step(loss)
        if run.is_main and epoch == 1:
            print("training")

if run.is_main:
    print(f"weights {model.weight.tolist()}", end="")
    if mode == "late":
        raise ValueError("late trouble")
