"""A step for each four batches, also across the ends of epochs."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader, count = mlp(), batches(), 0
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        (F.cross_entropy(model(x), y) / 4).backward()
        count += 1
        if count % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
result = model.state_dict()
