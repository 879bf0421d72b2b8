"""Guards against NaN before and after backward, which only some rows set off."""

import math

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp, points

data = points()
data.tensors[0][7, 0], data.tensors[0][90, 1] = math.nan, 1e3
model, loader = mlp(), batches(data)
average = torch.optim.swa_utils.AveragedModel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        if x[:, 1].max() > 100:
            continue
        loss.backward()
        if not loss.isfinite():
            continue
        optimizer.step()
        schedule.step()
        average.update_parameters(model)
assert schedule.last_epoch < EPOCHS * (len(loader) - 1)
result = {"model": model.state_dict(), "average": average.state_dict()}
