"""An ordinary script with no seed, which would run for days. Its arguments put faults into it."""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline

FAULTS = set(sys.argv[1:])


class Noisy(Dataset):
    def __init__(self):
        self.x = torch.randn(1000, 6, 8)
        self.offset = 0.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return x + 0.1 * torch.randn(6, 8) * np.random.rand() + self.offset, x[0, :3].argmax()


model = nn.Sequential(
    nn.TransformerEncoderLayer(8, 2, 32, dropout=0.2, batch_first=True),
    nn.Flatten(),
    nn.Linear(48, 32),
    nn.BatchNorm1d(32),
    nn.ReLU(),
    nn.Dropout(0.5),
    nn.Linear(32, 3),
)
data = Noisy()
loader = DataLoader(data, 48, shuffle=True, num_workers=int("loaders" in FAULTS))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
out = Path("out")
out.mkdir(exist_ok=True)
if "no-join" in FAULTS:
    sys.exit()

run = paceline.join(model, optimizer)
history = []
for epoch in run.epochs(100_000):
    history.append(epoch)
    if "forgetful" in FAULTS:
        optimizer.param_groups[0]["lr"] = 1e-2 / len(history)
    if "drifting" in FAULTS:
        data.offset += 0.002
    for x, y in run.batches(loader):
        if "crash" in FAULTS and len(x) < 20:
            raise ValueError("too few rows")
        if "hang" in FAULTS and run.steps == 2 and run.rank == 1:
            Path(os.environ["HANGING"]).touch()
            time.sleep(1000)
        noise = torch.randn_like(x) * np.random.rand() * random.random()
        if "numpy" in FAULTS:
            noise = torch.from_numpy(np.random.normal(size=x.shape)).float()
        with torch.autocast("cpu", enabled="bf16" in FAULTS):
            loss = F.cross_entropy(model(x + 0.1 * noise), y)
        if "divided" in FAULTS:
            loss = loss / run.workers
        loss.backward()
        if "run.step" in FAULTS:
            run.step(loss)
        elif "accumulate" not in FAULTS or run.steps % 16 == 15:
            optimizer.step()
            optimizer.zero_grad()
    if "second-optimizer" in FAULTS:
        other = torch.optim.SGD(model.parameters(), 0.1)
        for _ in run.batches(loader):
            other.step()
    if "own-loss" in FAULTS:
        with torch.no_grad():
            model[-1].weight *= 1 - 0.1 * loss
    if run.is_main:
        torch.save(model.state_dict(), out / "draft.pt")
        os.replace(out / "draft.pt", out / "best.pt")

if run.is_main:
    model.load_state_dict(torch.load(out / "best.pt"))
(out / "summary.json").write_text(json.dumps(run.metrics))
