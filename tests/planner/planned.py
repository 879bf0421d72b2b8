"""A script for the planner. Launched, each worker poses as a host of its own."""

import os
import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import paceline

os.environ["PACELINE_HOST"] = str(os.getpid())
x = torch.randn(100, 40)
loader = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=16, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=5 * len(loader))

with paceline.join(model, optimizer, compress="bf16", batch_scheduler=scheduler) as run:
    for _ in run.epochs(5):
        for x, y in run.batches(loader):
            run.step(run.backward(x, y, loss_fn=cross_entropy))
        Path(sys.argv[1]).touch()
