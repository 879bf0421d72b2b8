"""The models and their data. Trials are forked, so data that is loaded here is loaded once."""

import lzma
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.policies import data
from paceline.recipes import cifar10, fashion_mnist, mnist
from paceline.recipes.data.samples import Samples

CONTEXT, WIDTH, HEADS, CHARACTERS = 16, 32, 2, 128
HELD_OUT = 0.1


class Transformer(nn.Module):
    """One block, which predicts each next character."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))

    def forward(self, text: Tensor) -> Tensor:
        x = self.characters(text.long()) + self.positions
        q, k, v = self.attention(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(x))


def build_model(task: str) -> nn.Module:
    if task == "text":
        return Transformer()
    if task == "cifar10":
        return nn.Sequential(
            nn.Conv2d(3, 32, kernel_size=4, stride=4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))


@cache
def load(task: str) -> tuple[Samples, Samples]:
    """The training set and the held-out one."""
    given = os.environ.get(data.variable(task))
    if task == "text":
        assert given
        return _load_text(Path(given))
    recipe = {"mnist": mnist, "fashion": fashion_mnist, "cifar10": cifar10}[task]
    sets = recipe.load_data(Path(given) if given else None)
    for samples in sets if task == "cifar10" else ():  # at half the size, to save time
        halves = [
            F.avg_pool2d(part.float(), 2).round().byte() for part in samples.inputs.split(500)
        ]
        samples.inputs = torch.cat(halves)
    return sets


def _load_text(path: Path) -> tuple[Samples, Samples]:
    content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    codes = np.frombuffer(content, np.uint8) % CHARACTERS
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)[::CONTEXT]
    cut = round(len(windows) * (1 - HELD_OUT))
    training, held = (Samples(part[:, :-1], part[:, 1:]) for part in (windows[:cut], windows[cut:]))
    return training, held
