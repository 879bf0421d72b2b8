"""The models that contestants train. Each has torch's fused optimizer, whoever steps it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Rows:
    """A dataset that is indexed a batch at a time, so that loading costs nobody anything."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        return self.x[indices], self.y[indices]


class Shuffled:
    """Random batches, or one rank's equal part of each. The same for every contestant."""

    def __init__(self, samples: int, batch: int, steps: int, rank: int = 0, ranks: int = 1) -> None:
        self._samples, self._batch, self._steps = samples, batch, steps
        self._rank, self._ranks = rank, ranks
        self._seed = torch.initial_seed()

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(self._seed)
        batches: list[Tensor] = []
        while len(batches) < self._steps:
            order = torch.randperm(self._samples, generator=generator)
            batches += order.split(self._batch)[: self._samples // self._batch]
        for batch in batches[: self._steps]:
            yield batch.chunk(self._ranks)[self._rank].tolist()


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    rows: Rows
    batch: int  # of all workers together

    def loader(self, steps: int, rank: int = 0, ranks: int = 1) -> DataLoader:
        batches = Shuffled(len(self.rows), self.batch, steps, rank, ranks)
        return DataLoader(self.rows, batch_sampler=batches, collate_fn=tuple)


def _with_sgd(model: nn.Module, x: Tensor, batch: int) -> Workload:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    return Workload(model, optimizer, Rows(x, torch.randint(10, (len(x),))), batch)


def _mlp(*widths: int) -> nn.Module:
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), nn.ReLU())][:-1])


def wide_mlp() -> Workload:
    return _with_sgd(_mlp(784, 2048, 2048, 10), torch.randn(8192, 784), 128)


def small_cnn() -> Workload:
    layers = []
    for a, b in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), _mlp(1024, 128, 10))
    return _with_sgd(model, torch.randn(4096, 3, 32, 32), 128)


class _Transformer(nn.Module):
    def __init__(self, width: int = 128, layers: int = 4, length: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(1000, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, layers), nn.Linear(width, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.tokens(tokens) + self.positions).mean(1))


def small_transformer() -> Workload:
    model = _Transformer()
    rows = Rows(torch.randint(1000, (4096, 64)), torch.randint(10, (4096,)))
    return Workload(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), rows, 32)


def tiny_mlp() -> Workload:
    return _with_sgd(_mlp(64, 256, 10), torch.randn(8192, 64), 256)


def large_mlp() -> Workload:
    """For memory: 200 MB, in layers of 16 MB."""
    return _with_sgd(_mlp(*[2048] * 13, 10), torch.randn(64, 2048), 16)


class _Residual(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        stride = b // a
        self.main = nn.Sequential(_normalised(a, b, 3, stride), nn.ReLU(), _normalised(b, b, 3, 1))
        self.skip = _normalised(a, b, 1, stride) if a != b else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.skip(x)).relu()


def _normalised(a: int, b: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b))


def resnet() -> Workload:
    """ResNet-18 for 32x32 images. It and its data are on the GPU."""
    with torch.device("cuda"):
        blocks = [_Residual(*pair) for pair in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
        model = nn.Sequential(_normalised(3, 64, 3, 1), nn.ReLU(), *blocks, *head)
        model.to(memory_format=torch.channels_last)
        return _with_sgd(model, torch.randn(8192, 3, 32, 32), 1024)


def gpu_transformer() -> Workload:
    with torch.device("cuda"):
        model = _Transformer(width=512, layers=6, length=256, heads=8)
        rows = Rows(torch.randint(1000, (4096, 256)), torch.randint(10, (4096,)))
    return Workload(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), rows, 128)


def build(name: str, seed: int = 0) -> Workload:
    torch.manual_seed(seed)
    return globals()[name]()
