"""What is learned: the models, their data, and the one loop that all contestants run."""

import lzma
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.workloads import Rows, Shuffled

BATCH, LENGTH, CLIP = 32, 16, 1.0
WARM_UP = 0.1  # of a run
_CHARACTERS = 128
_HELD_OUT = 1024  # rows
_PRETRAINING, _LORA_RANK = 600, 8


class Task(NamedTuple):
    """A run's settings are these, and cached results are found by them."""

    model: str
    data: str
    rate: float
    seed: int
    steps: int


class Size(NamedTuple):
    rate: float
    """The one with which one machine ends best."""

    shortest_batch: float
    """The seconds of pace in which two cores surely compute a batch for four workers."""


SIZES = {
    "transformer": Size(2e-3, 0.6),
    "small": Size(2e-2, 0.1),
    "cnn": Size(2e-2, 0.1),
    "lora": Size(2e-2, 0.2),
}


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


class _Characters(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_CHARACTERS, width)
        self.positions = nn.Parameter(torch.randn(LENGTH, width))
        self.blocks = nn.Sequential(*[_Block(width) for _ in range(layers)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _CHARACTERS))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(x) + self.positions))


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, _LORA_RANK, bias=False)
        self.b = nn.Linear(_LORA_RANK, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.a(x))


def _model(name: str) -> nn.Module:
    if name == "cnn":
        layers = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
        head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)]
        return nn.Sequential(*layers, *head)
    return _Characters(*{"transformer": (256, 4), "small": (56, 2), "base": (128, 3)}[name])


def _windows(text: bytes) -> tuple[Rows, Rows]:
    """The last tenth is held out."""
    characters = torch.frombuffer(bytearray(text), dtype=torch.uint8).long() % _CHARACTERS
    windows = characters.unfold(0, LENGTH + 1, LENGTH)
    seen, held = windows.tensor_split([len(windows) * 9 // 10])
    held = held[:: max(1, len(held) // _HELD_OUT)][:_HELD_OUT]
    return Rows(seen[:, :-1], seen[:, 1:]), Rows(held[:, :-1], held[:, 1:])


def language_reference() -> bytes:
    """A text that comes with Python, so it needs no download."""
    from pydoc_data.topics import topics

    lines = (" ".join(line.split()) for key in sorted(topics) for line in topics[key].split("\n"))
    return "\n".join(filter(None, lines)).encode("ascii", "ignore")


def _data(model: str, path: Path) -> tuple[Rows, Rows]:
    if model == "cnn":
        from paceline.recipes.data.idx import read_idx_folder

        seen, held = (
            Rows(torch.tensor(x[:30_000]) / 255, torch.tensor(y[:30_000]).long())
            for x, y in read_idx_folder(path, "MNIST")
        )
        return seen, held
    if model == "lora":
        return _windows(language_reference())
    text = path.read_bytes()
    return _windows(lzma.decompress(text) if path.suffix == ".xz" else text)


def _loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


@dataclass
class Learner:
    task: Task
    model: nn.Module
    seen: Rows
    held: Rows

    def __post_init__(self) -> None:
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, self.task.rate, (0.9, 0.99), fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._schedule)

    def loader(self, rank: int = 0, ranks: int = 1) -> DataLoader:
        torch.manual_seed(self.task.seed)
        batches = Shuffled(len(self.seen), BATCH, self.task.steps, rank, ranks)
        return DataLoader(self.seen, batch_sampler=batches, collate_fn=tuple)

    def train(
        self,
        batches: Iterable[tuple[Tensor, Tensor]],
        wrapped: nn.Module | None = None,
    ) -> None:
        for x, y in batches:
            self.optimizer.zero_grad()
            _loss(wrapped or self.model, x, y).backward()
            nn.utils.clip_grad_norm_(self.trained, CLIP)
            self.optimizer.step()
            self.scheduler.step()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        parts = zip(self.held.x.split(128), self.held.y.split(128), strict=True)
        return sum(float(_loss(self.model, x, y)) * len(x) for x, y in parts) / len(self.held)

    def _schedule(self, step: int) -> float:
        """A warm-up, and then a cosine that ends at zero with the run."""
        rising = (step + 1) / (WARM_UP * self.task.steps)
        done = (step / self.task.steps - WARM_UP) / (1 - WARM_UP)
        return min(rising, 1.0) if done < 0 else (1 + math.cos(math.pi * min(done, 1.0))) / 2


def build(task: Task, cache: Path) -> Learner:
    model = _pretrained(task.data, cache) if task.model == "lora" else None
    torch.manual_seed(task.seed)
    if model:
        for block in model.requires_grad_(False).blocks:
            for name in ("qkv", "out", "up", "down"):
                setattr(block, name, _Adapted(getattr(block, name)))
    return Learner(task, model or _model(task.model), *_data(task.model, Path(task.data)))


def _pretrained(data: str, cache: Path) -> nn.Module:
    path = cache / f"base-{Path(data).name}.safetensors"
    if not path.exists():
        learner = build(Task("base", data, 3e-3, 0, _PRETRAINING), cache)
        learner.train(learner.loader())
        save_file(learner.model.state_dict(), path)
    model = _model("base")
    model.load_state_dict(load_file(path))
    return model
