"""A GradScaler whose scale grows, and that skips the steps at which one row overflows."""

import math

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp
from torch import nn

model, loader = mlp(), batches()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        losses = F.cross_entropy(model(x), y, reduction="none")
        scaler.scale((losses * torch.where(x[:, 0] > 2.3, math.inf, 1.0)).mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
assert scaler.get_scale() != 256.0 * 2**9
result = model.state_dict() | {"scale": torch.tensor(scaler.get_scale())}
