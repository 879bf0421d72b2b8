"""Parameters that only some rows use, under reentrant checkpointing."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

model, rare, loader = mlp(8, 8), mlp(8, 8), batches()
head = nn.Linear(8, 3).double()
parts = nn.ModuleList([model, rare, head])
optimizer = torch.optim.AdamW(parts.parameters(), lr=0.01, weight_decay=0.3)
# join parts, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        hidden = model(x)
        if (chosen := x[:, 0] > 1.7).any():
            hidden = hidden + chosen[:, None] * rare(x)
        optimizer.zero_grad()
        F.cross_entropy(checkpoint(head, hidden, use_reentrant=True), y).backward()
        optimizer.step()
result = parts.state_dict()
