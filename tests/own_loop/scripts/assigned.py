"""Gradients from autograd.grad that are assigned by hand, and a closure."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader = mlp(), batches()
first = torch.optim.Adam(model[0].parameters(), lr=0.02)
last = torch.optim.SGD(model[2].parameters(), lr=0.1)
# join model, [first, last]
for _ in range(EPOCHS):
    for x, y in loader:
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model[0].parameters()))
        for parameter, gradient in zip(model[0].parameters(), gradients, strict=True):
            parameter.grad = gradient
        first.step()
        last.zero_grad()
        last.step(lambda x=x, y=y: F.cross_entropy(model(x), y).backward())
result = model.state_dict()
