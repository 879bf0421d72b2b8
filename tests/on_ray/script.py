"""Says where it runs, and trains until the file that is its argument exists."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch.nn.functional as F
from shipped import build

import paceline

facts = {
    "host": os.environ.get("PACELINE_HOST"),
    "files": sorted(str(path) for path in Path().rglob("*") if "pycache" not in str(path)),
    "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
}
print(json.dumps(facts))
subprocess.Popen(["sleep", "600"])  # a child that would not end by itself

model, optimizer, loader = build()
with paceline.join(model, optimizer) as run:
    for _ in run.epochs(10**6):
        for x, y in run.batches(loader):
            time.sleep(0.02)
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
        if run.is_main and Path(sys.argv[1]).exists():
            run.stop()
if run.is_main:
    print("that was enough")
