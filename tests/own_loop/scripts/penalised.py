"""A gradient penalty by autograd.grad, and a head that is never used and must not decay."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp
from torch import nn

model, spare, loader = mlp(), mlp(), batches()
both = nn.ModuleDict({"model": model, "spare": spare})
optimizer = torch.optim.AdamW(both.parameters(), lr=0.01, weight_decay=0.5)
# join both, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        logits = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        torch.autograd.grad(spare(x).sum(), list(spare.parameters()))
        optimizer.zero_grad()
        (F.cross_entropy(logits, y) + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()
result = both.state_dict()
