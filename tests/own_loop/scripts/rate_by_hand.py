"""A warm-up and a cosine that are set by hand, from a count that the script keeps."""

import math

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader, step = mlp(), batches(), 0
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        step += 1
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * min(step / 5, 1 + math.cos(step / 10))
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
result = model.state_dict()
