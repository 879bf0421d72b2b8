"""A VAE whose trainer counts in an attribute, and raises a weight from epoch to epoch."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp

model, loader = mlp(outputs=16), batches()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
# join model, optimizer


class Trainer:
    def __init__(self):
        self.steps = 0

    def update(self, x, weight):
        self.steps += 1
        mean, log_variance = model(x).chunk(2, dim=1)
        divergence = (mean**2 + log_variance.exp() - log_variance).mean()
        optimizer.zero_grad()
        (F.mse_loss(mean, x) + weight * min(1, self.steps / 20) * divergence).backward()
        optimizer.step()

    def fit(self):
        ceiling = 0.1
        for _ in range(EPOCHS):
            ceiling *= 2
            weight = ceiling / 3
            for x, _ in loader:
                self.update(x, weight)


Trainer().fit()
result = model.state_dict()
