"""Sharpness-aware steps: the second gradient is taken where the first has led."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader = mlp(), batches()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        moves = [0.1 * p.grad / norm for p in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), moves)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), moves)
        optimizer.step()
        optimizer.zero_grad()
result = model.state_dict()
