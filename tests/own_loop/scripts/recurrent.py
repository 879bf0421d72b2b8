"""Truncated backpropagation through time: row 5 of the state goes on with row 5 of each batch."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, points
from torch.utils.data import DataLoader

model = torch.nn.LSTM(4, 8, num_layers=2, batch_first=True).double()
loader = DataLoader(points(216), 24)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
# join model, optimizer
for _ in range(EPOCHS):
    hidden = tuple(torch.zeros(2, 24, 8, dtype=torch.float64) for _ in "hc")
    for x, y in loader:
        hidden = tuple(each.detach() for each in hidden)
        output, hidden = model(x.view(len(x), 2, 4), hidden)
        optimizer.zero_grad()
        F.cross_entropy(output[:, -1], y).backward()
        optimizer.step()
result = model.state_dict()
