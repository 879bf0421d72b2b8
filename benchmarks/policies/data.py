"""The three tasks. Trials are forked, so a data set that is loaded here is loaded once."""

import os
from functools import cache
from pathlib import Path

from torch import nn

from paceline.recipes import cifar10, mnist, synthetic
from paceline.recipes.data.samples import Samples

TASKS = ("synthetic", "mnist", "cifar10")


def variable(task: str) -> str:
    """Names the task's folder. It is no argument, so that runs can be continued elsewhere."""
    return f"BENCHMARK_{task.upper()}"


@cache
def load(task: str) -> tuple[Samples, Samples]:
    if task == "synthetic":
        return synthetic.load_data()
    folder = os.environ.get(variable(task))
    return (mnist if task == "mnist" else cifar10).load_data(Path(folder) if folder else None)


def build_model(task: str) -> nn.Module:
    if task == "synthetic":
        return synthetic.build_model()
    return nn.Sequential(
        nn.Conv2d(1 if task == "mnist" else 3, 16, kernel_size=4, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 3 * 3, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
        nn.LogSoftmax(dim=1),
    )
