"""Accumulation by the index of `enumerate`, in a function that is called for each epoch."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader = mlp(), batches()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
# join model, optimizer


def train(updates):
    for i, (x, y) in enumerate(loader):
        (F.cross_entropy(model(x), y, label_smoothing=1 / (2 + updates)) / 4).backward()
        if (i + 1) % 4 == 0 or i + 1 == len(loader):
            optimizer.step()
            optimizer.zero_grad()
            updates += 1
    return updates


total = 0
for _ in range(EPOCHS):
    total = train(total)
result = {"model": model.state_dict(), "updates": total}
