"""Clipping, and a schedule that moves the rate and the momentum at each batch."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp
from torch import nn

model, loader = mlp(), batches()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=EPOCHS * len(loader) + 2)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
result = model.state_dict()
