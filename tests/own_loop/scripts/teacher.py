"""A student that learns from an average of its own weights."""

import copy

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader = mlp(), batches()
teacher = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        logits = model(x)
        loss = F.cross_entropy(logits, y) + F.mse_loss(logits, teacher(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
result = {"student": model.state_dict(), "teacher": teacher.state_dict()}
