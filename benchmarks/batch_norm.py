"""Test accuracy on MNIST against the rows that plain batch norm sees in a worker's share.

One process stands for all workers: each layer normalizes every share by itself. Batches have 64
rows. Either one share is small, as on a slow worker beside a fast one, or all are.
"""

import argparse
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import common
from paceline.recipes import mnist

BATCH, STEPS = 64, 400
SHARES = (2, 4, 8, 16)


class ByShare(nn.BatchNorm1d):
    """The first `count` shares have `rows` rows each, and one more has the rest."""

    rows, count = BATCH, 1

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(len(x), x.shape[1], -1)
        if not self.training:
            return super().forward(flat).view(x.shape)
        with torch.no_grad():  # the running statistics are those of the whole batch
            super().forward(flat)
        edge = self.rows * self.count
        # Each share's channels become channels of their own.
        small = flat[:edge].reshape(self.rows, self.count * x.shape[1], -1)
        parts = [small, flat[edge:]] if edge < len(x) else [small]
        normed = [F.batch_norm(part, None, None, training=True) for part in parts]
        whole = torch.cat([part.reshape(-1, *flat.shape[1:]) for part in normed])
        return (whole * self.weight[:, None] + self.bias[:, None]).view(x.shape)


def build(kind: str) -> nn.Module:
    if kind == "BatchNorm1d":
        first, second = nn.Linear(196, 128), nn.Linear(128, 128)
        layers = [nn.Flatten(), first, ByShare(128), nn.ReLU(), second, ByShare(128), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(128, 10))
    layers = []
    for inputs, outputs in (1, 16), (16, 32), (32, 64):  # maps of 7x7, 4x4 and 2x2
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), ByShare(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def accuracy(kind: str, rows: int, count: int, seed: int, data: list[Tensor]) -> float:
    x, y, test_x, test_y = data
    torch.manual_seed(seed)
    ByShare.rows, ByShare.count, model = rows, count, build(kind)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for batch in torch.randperm(len(x)).split(BATCH)[:STEPS]:
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return 100 * (model.eval()(test_x).argmax(1) == test_y).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    data = []
    for samples in mnist.load_data(options.mnist):
        x, y = samples[:]
        data += [F.avg_pool2d(x, 2), y]

    def cell(kind: str, rows: int, count: int) -> str:
        values = [accuracy(kind, rows, count, seed, data) for seed in range(options.seeds)]
        return f"{statistics.mean(values):.1f} ({min(values):.1f}-{max(values):.1f})"

    table = []
    for kind in ("BatchNorm1d", "BatchNorm2d"):
        whole = cell(kind, BATCH, 1)
        table.append([f"`{kind}`, one share", *[cell(kind, rows, 1) for rows in SHARES], whole])
        every = [cell(kind, rows, BATCH // rows) for rows in SHARES]
        table.append([f"`{kind}`, all shares", *every, whole])
    title = f"Accuracy in percent after {STEPS} steps: the mean of the seeds, and their range."
    common.table(title, ["Rows", *map(str, SHARES), str(BATCH)], table)


if __name__ == "__main__":
    main()
