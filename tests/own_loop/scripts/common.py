"""The data and the models of the scripts here, in float64."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3


def points(count=193):
    """The last batch of 24 has one row, so some workers have none."""
    x = torch.randn(count, 8, dtype=torch.float64)
    return TensorDataset(x, (x[:, 0] + x[:, 1] * x[:, 2] > 0).long() + (x[:, 3] > 1))


def batches(dataset=None):
    return DataLoader(dataset or points(), batch_size=24, shuffle=True)


def mlp(inputs=8, outputs=3, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs)).double()
